"""The ways in which a command or a call fails."""

import errno

from npamp_guard.core.calls import Verdict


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
