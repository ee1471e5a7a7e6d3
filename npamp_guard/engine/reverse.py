"""Behind a reverse listener, keep the server's own address out of what tells the app where to go next."""

from collections.abc import Callable
from dataclasses import replace

from npamp_guard.core.messages import Request, Response, header, without
from npamp_guard.formats.authority import parse_authority, rebased


def with_own_location(response: Response, request: Request, base: str, note: Callable[..., None]) -> Response:
    """Only where the server was not told the listener's name, and so could not use it."""
    location = header(response.headers, b"location")
    origin = f"{request.scheme}://{request.authority}"
    told = parse_authority(header(request.headers, b"host"), request.scheme)
    if not location.startswith(origin + "/") or told != (request.host, request.port):
        return response
    note(change="Location leads through the guard")
    field = (b"location", rebased(base, location).encode("latin-1"))
    return replace(response, headers=(*without(response.headers, b"location"), field))
