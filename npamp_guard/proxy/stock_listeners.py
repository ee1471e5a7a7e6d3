"""Where stock mitmproxy listens. By default that is every interface, from before it loads scripts."""

import asyncio

from mitmproxy import ctx
from mitmproxy.proxy.mode_specs import ProxyMode

LOOPBACK = "127.0.0.1"


def _modes() -> list[ProxyMode]:
    return [ProxyMode.parse(mode) for mode in ctx.options.mode]


def _is_everywhere(mode: ProxyMode) -> bool:
    return mode.custom_listen_host is None and not ctx.options.listen_host


def keep_to_loopback() -> None:
    """Call while a script loads. Listeners that were given no address have not been bound by then."""
    modes = _modes()
    for task in asyncio.all_tasks() if all(map(_is_everywhere, modes)) else ():
        if getattr(task.get_coro(), "__name__", "") == "setup_servers":
            task.cancel()
            ctx.master.addons.get("proxyserver").servers._instances = {}

    def narrowed(mode: ProxyMode) -> str:
        port = mode.listen_port(ctx.options.listen_port)
        if port is None or not _is_everywhere(mode):
            return mode.full_spec
        return f"{mode.full_spec.removesuffix(f'@{port}')}@{LOOPBACK}:{port}"

    distinct = list(dict.fromkeys(map(narrowed, modes)))
    ctx.options.update(mode=distinct, listen_host=ctx.options.listen_host or LOOPBACK)


async def listen_as_the_options_say() -> None:
    """A failure is logged as an error, which ends a mitmproxy that is starting."""
    await ctx.master.addons.get("proxyserver").setup_servers()
