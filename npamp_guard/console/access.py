"""Who may use the console: a browser on this machine, on the console's own page, holding the token."""

import secrets

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from npamp_guard.settings.values import parse_address

_ON_EVERY_RESPONSE = [
    (
        b"content-security-policy",
        b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        b"require-trusted-types-for 'script'; trusted-types 'none'",
    ),
    (b"cross-origin-opener-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
    (b"x-content-type-options", b"nosniff"),
    (b"cache-control", b"no-store"),
]


def _is_loopback(host: str) -> bool:
    """On any port, so that an SSH tunnel works. Another name would be DNS rebinding."""
    try:
        return ":" in host and parse_address(host).is_loopback
    except ValueError:
        return False


class Access:
    """The token travels in a header. A cookie would go to every other port on loopback as well."""

    def __init__(self, app: ASGIApp, token: str, public_paths: frozenset[str]) -> None:
        self._app = app
        self._credentials = f"Bearer {token}".encode()
        self._public_paths = public_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_hardened(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_ON_EVERY_RESPONSE]
            await send(message)

        app = self._refusal(scope["path"], Headers(scope=scope)) or self._app
        await app(scope, receive, send_hardened)

    def _refusal(self, path: str, headers: Headers) -> ASGIApp | None:
        host = headers.get("host", "")
        if not _is_loopback(host):
            return JSONResponse({"error": "The console answers only at a loopback address."}, 403)
        if headers.get("origin") not in (None, f"http://{host}"):
            return JSONResponse({"error": "The console answers only its own page."}, 403)
        offered = headers.get("authorization", "").encode("latin-1")
        if path not in self._public_paths and not secrets.compare_digest(offered, self._credentials):
            return JSONResponse({"error": "Open the address that the guard printed, token included."}, 401)
        return None
