"""Text from traffic, made fit for a terminal or a log line."""


def printable(text: str, limit: int = 200) -> str:
    """At most `limit` characters of `text`, with control and direction characters spelt out."""
    shown = text if len(text) <= limit else text[: limit - 1] + "…"
    if shown.isprintable():
        return shown
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in shown)


def size_text(limit: int) -> str:
    return f"{limit >> 20} MiB ({limit} bytes)" if limit % (1 << 20) == 0 else f"{limit} bytes"
