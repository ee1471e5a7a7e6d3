"""The streaming class: numbered events, the end of a stream, and cancelling it (NPAMP-CC-STREAM)."""

from npamp_guard.npamp.bridge.envelope import FINAL, Control, Frame, FrameType, StreamControl
from npamp_guard.npamp.errors import Malformed


class Producer:
    """Numbers the events of one direction of a stream (§5.1)."""

    def __init__(self, protocol: int, correlation: bytes) -> None:
        self._protocol = protocol
        self._correlation = correlation
        self.last_id = 0

    def event(self, message: bytes) -> Frame:
        self.last_id += 1
        control = StreamControl(Control.DATA, self.last_id)
        return Frame(FrameType.STREAM_DATA, self._protocol, self._correlation, message, control=control)

    def end(self, last_message: bytes = b"") -> Frame:
        control = StreamControl(Control.DATA, self.last_id + 1)
        return _end(self._protocol, self._correlation, control, last_message)


class Consumer:
    """Holds one direction of a stream to the event-id invariant (§9)."""

    def __init__(self) -> None:
        self.last_id = 0

    def accept(self, frame: Frame) -> None:
        """A frame with no StreamControl is a plain Bridge stream's, and has no id to check."""
        if frame.control is None or frame.control.cancel_ack:
            return
        if frame.control.control is not Control.DATA or frame.control.event_id <= self.last_id:
            raise Malformed("a stream's event ids must rise")
        self.last_id = frame.control.event_id


def cancel(protocol: int, correlation: bytes, last_consumed: int) -> Frame:
    """§7.1."""
    return _end(protocol, correlation, StreamControl(Control.CANCEL, last_consumed))


def cancel_acknowledgement(protocol: int, correlation: bytes, last_emitted: int) -> Frame:
    """§7.2."""
    return _end(protocol, correlation, StreamControl(Control.DATA, last_emitted, cancel_ack=True))


def is_cancel(frame: Frame) -> bool:
    control = frame.control
    return frame.type is FrameType.STREAM_END and control is not None and control.control is Control.CANCEL


def is_resume(frame: Frame) -> bool:
    return frame.control is not None and frame.control.control is Control.RESUME


def _end(protocol: int, correlation: bytes, control: StreamControl, message: bytes = b"") -> Frame:
    return Frame(FrameType.STREAM_END, protocol, correlation, message, control=control, flags=FINAL)
