"""An association after its handshake (core, "State Machine"). One machine serves both roles.

Two rules decide the fate of a frame that arrives:

1. A frame that is not authentic (cleartext, forged, out of sequence, on a channel that we do not serve) is
   dropped and counted. It changes nothing, so whoever can inject one cannot end the association.
2. An authentic frame is carried to the caller or found in `_HANDLERS`. Any other is fatal under draft-02.
   Draft-01 has no such rule, and there it is dropped and counted too.

Frames for the Bridge channel wait in one queue for credit and are sealed as they leave it, so a change of
keys never overtakes a frame that was sealed before it.
"""

from collections import Counter, deque
from collections.abc import Callable
from enum import Enum, auto

from msgspec import Struct

from npamp_guard.npamp import control, kem, tlv
from npamp_guard.npamp.errors import ErrorCode, ProtocolError, Violation
from npamp_guard.npamp.flow import Flow
from npamp_guard.npamp.frames import (
    BRIDGE,
    BRIDGE_TYPES,
    CONTROL,
    HEADER_SIZE,
    MAX_PLAINTEXT,
    SEALED,
    TAG_SIZE,
    URGENT,
    Frame,
    FrameType,
)
from npamp_guard.npamp.handshake import Established
from npamp_guard.npamp.limits import KEY_UPDATE_FRAMES, KEY_UPDATE_OCTETS, MAX_UNACKNOWLEDGED
from npamp_guard.npamp.records import Direction
from npamp_guard.npamp.schedule import Transcript
from npamp_guard.npamp.tlv import Tag

_OVERHEAD = HEADER_SIZE + TAG_SIZE
_MARKER_SIZE = len(control.epoch_marker(0))
_UPKEEP = (FrameType.KEY_UPDATE, FrameType.KEY_UPDATE_ACK)


class State(Enum):
    ESTABLISHED = auto()
    CLOSING = auto()  # we have sent CLOSE
    CLOSED = auto()


class Counters(Struct):
    frames_sent: int = 0
    frames_received: int = 0
    key_updates_sent: int = 0
    key_updates_received: int = 0
    ratchets: int = 0
    rekems: int = 0
    probes_answered: int = 0
    # Frames that were dropped.
    cleartext: int = 0
    forged: int = 0
    replayed: int = 0
    reordered: int = 0
    unknown_channel: int = 0
    unexpected: int = 0


class Connection:
    def __init__(
        self,
        established: Established,
        *,
        flow_control: bool,
        key_update_frames: int = KEY_UPDATE_FRAMES,
        key_update_octets: int = KEY_UPDATE_OCTETS,
    ) -> None:
        self.state = State.ESTABLISHED
        self.reason = ""  # why it is CLOSED
        self.counters = Counters()
        self.held = 0  # octets that wait for credit
        self.unsent = 0  # octets that wait for `data_to_send`
        self.answered = 0  # octets that the peer's own requests have made us send, ever
        self._strict = established.generation.strict
        self._reader = established.reader
        self._sending = Direction(established.master, established.role, established.aead)
        self._receiving = Direction(established.master, established.role.other, established.aead)
        self._flow = Flow(required=flow_control)
        self._key_update_frames = key_update_frames
        self._key_update_octets = key_update_octets
        self._waiting: deque[tuple[int, bytes]] = deque()
        self._outgoing: deque[bytes | memoryview] = deque()
        self._unacknowledged: Counter[tuple[int, int]] = Counter()  # a re-KEM lets epochs repeat

    # Sending

    def send(self, *frames: tuple[int, bytes]) -> None:
        """Queues Bridge frames: all of them, or none if one is too large."""
        size = 0
        for _, plaintext in frames:
            if len(plaintext) > MAX_PLAINTEXT:
                raise ValueError(f"a frame holds at most {MAX_PLAINTEXT} octets, not {len(plaintext)}")
            size += len(plaintext) + _OVERHEAD
        if self.state is State.ESTABLISHED:
            self.held += size
            self._waiting += frames
            self._release()

    def update_keys(self) -> None:
        for channel in (CONTROL, BRIDGE):
            self._send_on(channel, FrameType.KEY_UPDATE, bytes(_MARKER_SIZE))

    def probe(self) -> None:
        """Asks for a sign of life, which `counters.probes_answered` records.

        Upstream's SDK answers no PING, but every peer must answer a key update.
        """
        self._send_on(CONTROL, FrameType.PING if self._flow.active else FrameType.KEY_UPDATE)

    def grant(self) -> None:
        """Call when what `receive` returned has been dealt with: until then the peer gets no more credit."""
        if (limit := self._flow.grant()) is not None:
            self._send_on(CONTROL, FrameType.FLOW_UPDATE, control.counter(limit))

    def close(self) -> None:
        """Sends CLOSE, which is our last frame. What still waits for credit is given up."""
        if self.state is State.ESTABLISHED:
            self._seal(CONTROL, FrameType.CLOSE, b"")
            self.state = State.CLOSING
            self._discard_waiting()

    def fail(self, error: ProtocolError) -> None:
        """Ends the association with an ERROR frame."""
        if self.state is State.ESTABLISHED:
            self._seal(CONTROL, FrameType.ERROR, control.error_body(error))
        self.end(f"the peer broke the protocol ({error})")

    def end(self, reason: str) -> None:
        """Ends the association without a word."""
        if self.state is not State.CLOSED:
            self.state = State.CLOSED
            self.reason = reason
            self._discard_waiting()
            self._sending.forget()
            self._receiving.forget()

    def data_to_send(self, limit: int | None = None) -> bytes:
        """All that waits, or its first `limit` octets."""
        waiting = self._outgoing
        if limit is None or self.unsent <= limit:
            data = b"".join(waiting)
            waiting.clear()
        else:
            parts = []
            while len(waiting[0]) <= limit:
                parts.append(waiting.popleft())
                limit -= len(parts[-1])
            split = memoryview(waiting[0])
            data, waiting[0] = b"".join([*parts, split[:limit]]), split[limit:]
        self.unsent -= len(data)
        return data

    def _send_on(self, channel: int, frame_type: int, plaintext: bytes = b"") -> None:
        if channel == BRIDGE:
            self.send((frame_type, plaintext))
        elif self.state is State.ESTABLISHED and self._emit(CONTROL, frame_type, plaintext):
            self._emit(CONTROL, FrameType.KEY_UPDATE, b"")

    def _answer(self, channel: int, frame_type: int, plaintext: bytes) -> None:
        self.answered += len(plaintext) + _OVERHEAD
        self._send_on(channel, frame_type, plaintext)

    def _release(self) -> None:
        waiting = self._waiting
        while waiting and self._flow.spend(len(waiting[0][1]) + TAG_SIZE):
            frame_type, plaintext = waiting.popleft()
            self.held -= len(plaintext) + _OVERHEAD
            if self._emit(BRIDGE, frame_type, plaintext):
                waiting.appendleft((FrameType.KEY_UPDATE, bytes(_MARKER_SIZE)))
                self.held += _MARKER_SIZE + _OVERHEAD

    def _emit(self, channel: int, frame_type: int, plaintext: bytes) -> bool:
        """Seals a frame, and says whether its key is due for an update."""
        key = self._sending.keys[channel]
        if frame_type not in _UPKEEP:
            self._seal(channel, frame_type, plaintext)
            return key.sequence >= self._key_update_frames or key.octets >= self._key_update_octets
        if frame_type == FrameType.KEY_UPDATE_ACK:
            self._seal(channel, frame_type, plaintext)
            # Never by the configured limits: two peers with tiny ones would trade updates for ever.
            return key.sequence >= KEY_UPDATE_FRAMES
        # Only now is the epoch known, since a re-KEM may have reset it while the update was waiting.
        self._seal(channel, frame_type, control.epoch_marker(key.epoch + 1))
        self._sending.update(channel)
        self.counters.key_updates_sent += 1
        self._unacknowledged[channel, key.epoch + 1] += 1
        if len(self._unacknowledged) > MAX_UNACKNOWLEDGED:
            del self._unacknowledged[next(iter(self._unacknowledged))]
        return False

    def _seal(self, channel: int, frame_type: int, plaintext: bytes) -> None:
        self._outgoing += self._sending.keys[channel].seal_in_parts(frame_type, plaintext)
        self.unsent += len(plaintext) + _OVERHEAD
        self.counters.frames_sent += 1

    def _discard_waiting(self) -> None:
        self._waiting.clear()
        self.held = 0

    # Receiving

    def receive(self, data: bytes) -> list[tuple[int, bytes]]:
        """The Bridge frames in `data`, as type and plaintext. A fault is not raised: it shows in `state`."""
        carried: list[tuple[int, bytes]] = []
        if self.state is State.CLOSED:
            return carried
        self._reader.feed(data)
        try:
            while self._receiving.keys and (frame := self._reader.take()):
                plaintext = self._open(frame)
                if plaintext is None:
                    continue
                if frame.flags != SEALED and (self._strict or frame.flags != SEALED | URGENT):
                    raise Violation(ErrorCode.UNEXPECTED_MESSAGE, f"a frame with flags {frame.flags:#x}")
                if frame.channel == BRIDGE:
                    self._flow.charge(len(frame.payload))
                    if frame.type in BRIDGE_TYPES:
                        carried.append((frame.type, plaintext))
                        continue
                if handler := _HANDLERS[frame.channel].get(frame.type):
                    handler(self, frame.channel, plaintext)
                else:
                    self._unexpected(f"frame type {frame.type:#06x} on channel {frame.channel:#06x}")
        except ProtocolError as error:
            self.fail(error)
        return carried

    def _open(self, frame: Frame) -> bytes | None:
        counters = self.counters
        key = self._receiving.keys.get(frame.channel)
        if not frame.flags & SEALED:
            counters.cleartext += 1
        elif key is None:
            counters.unknown_channel += 1
            self._flow.overlook(len(frame.payload))
        elif frame.sequence < key.sequence:
            counters.replayed += 1
        elif frame.sequence > key.sequence:
            counters.reordered += 1
        elif (plaintext := key.open(frame)) is None:
            counters.forged += 1
        else:
            counters.frames_received += 1
            return plaintext
        return None

    def _unexpected(self, what: str) -> None:
        if self._strict:
            raise Violation(ErrorCode.UNEXPECTED_MESSAGE, what)
        self.counters.unexpected += 1

    def _on_ping(self, channel: int, body: bytes) -> None:
        self._answer(channel, FrameType.PONG, body)

    def _on_pong(self, channel: int, body: bytes) -> None:
        self.counters.probes_answered += 1

    def _on_close(self, channel: int, body: bytes) -> None:
        if body and self._strict:
            raise Violation(ErrorCode.UNEXPECTED_MESSAGE, "CLOSE with a payload")
        self._seal(CONTROL, FrameType.CLOSE_ACK, b"")
        self.end("the peer closed the association")

    def _on_close_ack(self, channel: int, body: bytes) -> None:
        if body or self.state is not State.CLOSING:
            self._unexpected("a CLOSE_ACK that was not asked for, or has a payload")
        else:
            self.end("closed")

    def _on_error(self, channel: int, body: bytes) -> None:
        self.end(control.describe_error(body))

    def _on_key_update(self, channel: int, body: bytes) -> None:
        epoch, due = control.read_epoch_marker(body), self._receiving.keys[channel].epoch + 1
        if epoch != due:
            raise Violation(ErrorCode.KEY_UPDATE_OUT_OF_ORDER, f"epoch {epoch} in place of {due}")
        self._receiving.update(channel)
        self.counters.key_updates_received += 1
        self._answer(channel, FrameType.KEY_UPDATE_ACK, body)

    def _on_key_update_ack(self, channel: int, body: bytes) -> None:
        update = channel, control.read_epoch_marker(body)
        if update not in self._unacknowledged:
            self._unexpected("a KEY_UPDATE_ACK that was not asked for")
            return
        self._unacknowledged[update] -= 1
        if not self._unacknowledged[update]:
            del self._unacknowledged[update]
        if channel == CONTROL:
            self.counters.probes_answered += 1

    def _on_flow_update(self, channel: int, body: bytes) -> None:
        if self._strict or self._flow.active:
            self._flow.raise_limit(control.read_counter(body))
            self._release()
        else:
            self._unexpected("FLOW_UPDATE, for which draft-01 defines no body")

    def _on_ratchet(self, channel: int, body: bytes) -> None:
        [generation] = tlv.values(body, (Tag.RATCHET_GENERATION,))
        _require_next(generation, self._receiving)
        self._receiving.ratchet()
        self.counters.ratchets += 1
        self._answer(CONTROL, FrameType.MASTER_RATCHET_ACK, body)

    def _on_rekem(self, channel: int, body: bytes) -> None:
        """Binding §9.6: the answer is our last frame under the old root."""
        share, generation = tlv.values(body, (Tag.KEM_SHARE, Tag.RATCHET_GENERATION))
        _require_next(generation, self._sending)
        if self.state is not State.ESTABLISHED:
            return
        ciphertext, shared = kem.encapsulate(share)
        answer = tlv.encode(Tag.KEM_CIPHERTEXT, ciphertext) + tlv.encode(Tag.RATCHET_GENERATION, generation)
        self._seal(CONTROL, FrameType.REKEM_ACK, answer)
        self.answered += len(answer) + _OVERHEAD
        transcript = Transcript()
        transcript.add_frame(FrameType.REKEM, body)
        self._sending.rekey(shared, transcript.add_frame(FrameType.REKEM_ACK, answer))
        self.counters.rekems += 1


def _require_next(generation: bytes, direction: Direction) -> None:
    if control.read_counter(generation) != direction.generation + 1:
        raise Violation(ErrorCode.UNEXPECTED_MESSAGE, "a ratchet step that is not the next one")


type _Handlers = dict[int, Callable[[Connection, int, bytes], None]]

_ON_ANY_CHANNEL: _Handlers = {
    FrameType.PING: Connection._on_ping,
    FrameType.PONG: Connection._on_pong,
    FrameType.CLOSE: Connection._on_close,
    FrameType.ERROR: Connection._on_error,
    FrameType.KEY_UPDATE: Connection._on_key_update,
    FrameType.KEY_UPDATE_ACK: Connection._on_key_update_ack,
}
# We start neither a ratchet nor a re-KEM, so their acknowledgements are never legal.
_HANDLERS: dict[int, _Handlers] = {
    BRIDGE: _ON_ANY_CHANNEL,
    CONTROL: {
        **_ON_ANY_CHANNEL,
        FrameType.CLOSE_ACK: Connection._on_close_ack,
        FrameType.FLOW_UPDATE: Connection._on_flow_update,
        FrameType.MASTER_RATCHET: Connection._on_ratchet,
        FrameType.REKEM: Connection._on_rekem,
    },
}
