"""The ways in which a command or a call fails."""

import errno
import logging

from npamp_guard.core.calls import Verdict
from npamp_guard.core.text import size_text

log = logging.getLogger(__name__)


class InputError(Exception):
    """Something that the user can put right. Commands print the message, with no traceback."""


class CannotListen(InputError):
    def __init__(self, address: object, error: OSError) -> None:
        # Not the system's "already in use": scripts wait for a line that holds "ready".
        why = "the address is in use" if error.errno == errno.EADDRINUSE else error.strerror or error
        super().__init__(f"cannot listen on {address}: {why}")


class Refused(Exception):
    """The call was not forwarded, by decision. Between guards this is BRIDGE_ERROR `SafetyPolicy`."""

    def __init__(self, verdict: Verdict) -> None:
        super().__init__(verdict.explanation)
        self.verdict = verdict


class TransportFailure(Exception):
    """The peer or server failed us. The message is fit for the app and the log."""

    consequence = "The call may have run."

    @property
    def explanation(self) -> str:
        """What the app, or its model, is told."""
        return f"npamp-guard: {str(self).rstrip('.')}. {self.consequence}"


class NotDelivered(TransportFailure):
    """The server certainly never got the request."""

    consequence = "The call did not run."


class CutShort(TransportFailure):
    """The server may have acted on the request, and its answer is missing or incomplete."""


class SocketClosed(Exception):
    """A WebSocket ended."""

    def __init__(self, code: int, reason: str = "") -> None:
        super().__init__(f"closed with {code}")
        self.code = code
        self.reason = reason


class TooLarge(Exception):
    """A body, or one event of a stream, is longer than `limits.body_bytes`."""

    def __init__(self, limit: int) -> None:
        super().__init__(f"larger than the limit of {size_text(limit)}")
        self.limit = limit


class Unjudgeable(ValueError):
    """The guard cannot be sure what a message says. The error's text is fit for the app and the log."""


def as_failure(error: Exception) -> TransportFailure:
    """What to tell the caller about an error that came after its call was allowed."""
    if isinstance(error, TransportFailure):
        return error
    if isinstance(error, TooLarge):
        return CutShort(f"the reply is {error}; raise `limits.body_bytes`")
    if isinstance(error, Unjudgeable):
        return CutShort(f"the reply is withheld because it cannot be judged: {error}")
    if isinstance(error, Refused):
        return CutShort(error.verdict.explanation)
    log.error("A reply is withheld because judging it failed", exc_info=error)
    return CutShort("the reply is withheld because the guard failed while judging it")
