"""Numbered envelopes over a link that may lose, repeat or delay them.

Within a session, messages arrive once and in order. At any gap or silence the session ends, and the peer starts another
with a hello and its whole state. So no other code deals with lost or stale messages.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol

from msgspec import Raw, Struct

from feedline.protocol.errors import FeedlineError, ProtocolError
from feedline.protocol.limits import HEARTBEAT_S, MAX_MESSAGE_BYTES, PROTOCOL_VERSION, SILENCE_S
from feedline.protocol.messages import Decoder, Message, encode

ENDED = -1  # In place of a number: the broker doesn't know this session.
_ROOM_BYTES = MAX_MESSAGE_BYTES - 1024


class Envelope(Struct, array_like=True):
    """The first two fields stay as they are in every version, so that a peer can be told of a difference."""

    version: int
    session: int
    number: int = 0
    messages: list[Raw] = []


class _Head(Struct, array_like=True):
    version: int
    session: int


_decode_envelope, _decode_head = Decoder(Envelope), Decoder(_Head)


def open_envelope(data: bytes) -> Envelope:
    try:
        envelope: Envelope = _decode_envelope(data)
    except ProtocolError:
        head = _decode_head(data)
        if head.version == PROTOCOL_VERSION:
            raise
        return Envelope(head.version, head.session)
    return envelope


def ended(session: int) -> bytes:
    return encode(Envelope(PROTOCOL_VERSION, session, ENDED))


class Session:
    """One end of a session."""

    def __init__(self, session_id: int, now: float) -> None:
        self.id = session_id
        self.sent = self.received = 0
        self.sent_at = self.heard_at = now

    def wrap(self, messages: Sequence[Message | Raw], now: float) -> list[bytes]:
        """Frames for the messages. For none, a heartbeat if one is due."""
        if not messages and now - self.sent_at < HEARTBEAT_S:
            return []
        groups: list[list[Raw]] = [[]]
        room = _ROOM_BYTES
        for message in messages:
            raw = message if isinstance(message, Raw) else Raw(encode(message))
            if len(raw) > _ROOM_BYTES:  # The receiver would drop the connection without a word.
                raise ProtocolError(f"a {type(message).__name__} of {len(raw)} bytes is over {MAX_MESSAGE_BYTES}")
            if len(raw) > room:
                groups.append([])
                room = _ROOM_BYTES
            groups[-1].append(raw)
            room -= len(raw)
        first, self.sent, self.sent_at = self.sent, self.sent + len(groups), now
        return [encode(Envelope(PROTOCOL_VERSION, self.id, first + n, group)) for n, group in enumerate(groups)]

    def accept(self, envelope: Envelope, now: float) -> list[Raw] | None:
        """The envelope's messages, none if it is a repeat, or None if the session is over."""
        if envelope.number == ENDED or envelope.number > self.received:
            return None
        if envelope.number < self.received:
            return []
        self.received += 1
        self.heard_at = now
        return envelope.messages

    def silent(self, now: float) -> bool:
        return now - self.heard_at > SILENCE_S


class Machine(Protocol):
    """A peer's state, which knows nothing of sockets."""

    outbox: list[Message]
    decode: Decoder

    def greet(self) -> None:
        """Forget what belonged to the last session, and put a hello in the outbox."""

    def handle(self, message: Any) -> None: ...


class Caller:
    """Keeps a machine in a session with the broker."""

    def __init__(self, machine: Machine, new_id: Callable[[], int], now: float) -> None:
        self._machine = machine
        self._new_id = new_id
        self.restart(now)

    def restart(self, now: float) -> None:
        self.session = Session(self._new_id(), now)
        self._machine.outbox.clear()
        self._machine.greet()

    @property
    def answered(self) -> bool:
        return self.session.received > 0

    def receive(self, data: bytes, now: float) -> None:
        envelope = open_envelope(data)
        if envelope.version != PROTOCOL_VERSION:
            raise FeedlineError(
                f"the broker speaks protocol version {envelope.version}, and this Feedline speaks version "
                f"{PROTOCOL_VERSION}. Install the same release on both."
            )
        if envelope.session != self.session.id:
            return
        messages = self.session.accept(envelope, now)
        if messages is None:
            self.restart(now)
        for raw in messages or ():
            self._machine.handle(self._machine.decode(raw))

    def frames(self, now: float) -> list[bytes]:
        frames = self.session.wrap(self._machine.outbox, now)
        self._machine.outbox.clear()
        return frames
