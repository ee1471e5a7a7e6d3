"""Records in a few words each. The words hold text from traffic: pass them through `printable`."""

from npamp_guard.evidence.chain import Record

# A decision when it was enforced, and when it was only observed.
_VERDICTS = {
    "allow": ("allow", "allow"),
    "deny": ("DENY", "would deny"),
    "require_approval": ("HOLD", "would hold"),
}


def verdict_text(decision: Record) -> str:
    return _VERDICTS[decision["decision"]][not decision["enforced"]]


def call_text(decision: Record) -> str:
    agent = f"{decision['agent']}: " if decision["agent"] else ""
    if decision["origin"] == "model":
        return f"{agent}model asks for {decision['tool']}"
    asker = "server asks " if decision["origin"] == "server" else ""
    target = decision["tool"] or decision.get("model") or decision.get("callee") or ""
    return f"{agent}{asker}{decision['protocol']} {decision['method']} {target}".rstrip()


def outcome_text(outcome: Record) -> str:
    details = [str(outcome[key]) for key in ("status", "error") if key in outcome]
    if "input_tokens" in outcome:
        details.append(f"{outcome['input_tokens']}+{outcome.get('output_tokens', 0)} tokens")
    word: str = outcome["outcome"] if outcome["outcome"] in ("ok", "released") else outcome["outcome"].upper()
    return f"{word} ({', '.join(details)})" if details else word
