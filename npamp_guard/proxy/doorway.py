"""What a listener settles before the pipeline: who the client is, and which server it means."""

import base64
import hmac
from collections.abc import Sequence
from dataclasses import dataclass, replace

from mitmproxy import http

from npamp_guard.calls import Verdict, denial
from npamp_guard.messages import Request, Response, header, without
from npamp_guard.settings.model import Client
from npamp_guard.settings.values import Address
from npamp_guard.surfaces.http import HttpVoice, parse_authority
from npamp_guard.surfaces.recognise import Unreadable


@dataclass(frozen=True, slots=True)
class _ChallengeVoice(HttpVoice):
    status: int = 407

    def refusal(self, verdict: Verdict) -> Response:
        response = HttpVoice.refusal(self, verdict)
        return replace(
            response, headers=(*response.headers, (b"Proxy-Authenticate", b'Basic realm="npamp-guard"'))
        )


def stranger() -> Unreadable:
    remedy = "Send a name and password from `ingress.clients`, as in http://NAME:PASSWORD@HOST:PORT."
    verdict = denial("guard.credentials", "This listener needs proxy credentials.", remedy)
    return Unreadable(verdict, _ChallengeVoice(), forwardable=False)


class Credentials:
    def __init__(self, clients: Sequence[Client]) -> None:
        self._secrets = {client.name: client.password.reveal().encode() for client in clients}

    def add(self, name: str, password: str) -> None:
        self._secrets[name] = password.encode()

    def are_needed_at(self, listener: Address) -> bool:
        return bool(self._secrets) or not listener.is_loopback

    def user_of(self, request: http.Request) -> str | None:
        """Takes the header off the request, so that no saved flow holds it."""
        scheme, _, token = request.headers.pop("proxy-authorization", "").partition(" ")
        try:
            name, _, password = base64.b64decode(token.strip(), validate=True).partition(b":")
            secret = self._secrets.get(name.decode())
        except ValueError:
            return None
        proved = scheme.lower() == "basic" and secret is not None and hmac.compare_digest(secret, password)
        return name.decode() if proved else None


def through_reverse(request: Request, listener: Address, client_scheme: str) -> tuple[Request, str]:
    """The request as its server should get it, and the listener's origin as the app knows it.

    A web page that rebinds its name to loopback shows that name as Host. The server cannot be left to notice,
    because any Host but its own might select another site there.
    """
    sent = header(request.headers, b"host") or str(listener)
    named = parse_authority(sent, client_scheme)
    server = Address(request.host, request.port)
    if named is None or (listener.is_loopback and not named.is_loopback and named != server):
        reason = "The Host header names neither this listener nor its server."
        verdict = denial("guard.ambiguous", reason, f"Call it as {client_scheme}://{listener}.")
        raise Unreadable(verdict, HttpVoice(), forwardable=False)
    if not (named.is_loopback and server.is_loopback):
        headers = ((b"Host", request.authority.encode()), *without(request.headers, b"host"))
        request = replace(request, headers=headers)
    return request, f"{client_scheme}://{listener if named == server else sent}"


def by_name(request: Request) -> Request:
    """A redirected connection has only an address. Judge and dial the name that the server is told."""
    named = parse_authority(header(request.headers, b"host"), request.scheme)
    return replace(request, host=named.host) if named is not None and named.port == request.port else request
