"""The data port's protocol: one-use tickets, and AES-GCM frames under a fresh key for each connection."""

from __future__ import annotations

import os
import struct
from typing import Annotated, Any

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from msgspec import Meta, Struct

from feedline.protocol.dtypes import Array
from feedline.protocol.errors import ProtocolError
from feedline.protocol.keys import Key
from feedline.protocol.limits import KIB
from feedline.protocol.memory import STAMP
from feedline.protocol.messages import Decoder, Place
from feedline.protocol.order import Count
from feedline.protocol.table import Allocator, Selection

SALT_BYTES = 16
INLINE_BYTES = 32 * KIB  # Buffers up to this size travel within their reply's first frame.
_NONCE_BYTES, _TAG_BYTES = 12, 16
_TICKETS_REMEMBERED = 2**14
_BYTE = np.dtype(np.uint8)

# Each frame begins with a head in the clear, which the seal covers.
REQUEST_HEAD = struct.Struct(f"<Q{SALT_BYTES}s")  # The holder, and the connection's salt.
REPLY_HEAD = struct.Struct("<QI")  # The fetch, and which of its frames this is.


class Fetch(Struct, array_like=True):
    id: Count
    place: Place
    start: Count
    stop: Count
    picked: bytes = b""  # Row numbers as uint32, in place of `start` and `stop`.

    @classmethod
    def of(cls, fetch_id: int, place: Place, rows: Selection) -> Fetch:
        if isinstance(rows, range):
            return cls(fetch_id, place, rows.start, rows.stop)
        return cls(fetch_id, place, 0, 0, rows.astype("<u4").tobytes())

    def rows(self, available: int) -> Selection:
        if self.picked and len(self.picked) % 4 == 0:
            picked = np.frombuffer(self.picked, "<u4").astype(np.int64)
            if len(picked) <= available and picked.max() < available:
                return picked
        elif self.start < self.stop <= available:
            return range(self.start, self.stop)
        raise ProtocolError("a fetch asks for rows that its chunk doesn't have")


class Reply(Struct, array_like=True):
    """Frame 0 of a fetch. The buffers that aren't inline follow, in pieces. An empty layout says the chunk is gone."""

    layout: bytes = b""
    inline: list[bytes] = []


decode_fetches = Decoder(Annotated[list[Fetch], Meta(max_length=4096)])
decode_reply = Decoder(Reply)


class Seal:
    """One direction of one connection. Nonces are random, so that a replayed request can't make one repeat."""

    def __init__(self, key: Key, direction: str, holder: int, salt: bytes) -> None:
        self._cipher = AESGCM(key.derive(direction, STAMP.pack(holder), salt))

    def seal(self, head: bytes, content: Any, empty: Allocator = np.empty) -> Array:
        start = len(head) + _NONCE_BYTES
        frame, nonce = empty((start + len(content) + _TAG_BYTES,), _BYTE), os.urandom(_NONCE_BYTES)
        frame.data[:start] = head + nonce
        self._cipher.encrypt_into(nonce, content, head, frame.data[start:])
        return frame

    def open(self, frame: memoryview, head_bytes: int, into: Any = None) -> bytes:
        """The content. With `into`, it is written there, which after an error must count as unfilled."""
        start = head_bytes + _NONCE_BYTES
        parts = frame[head_bytes:start], frame[start:], frame[:head_bytes]
        try:
            if into is None:
                return self._cipher.decrypt(*parts)
            self._cipher.decrypt_into(*parts, into)
        except (InvalidTag, ValueError):
            raise ProtocolError("a sealed frame was damaged, or sealed with another key") from None
        return b""


def new_ticket(key: Key, gate: int) -> tuple[bytes, bytes]:
    name = os.urandom(SALT_BYTES).hex().encode()
    return name, key.derive("ticket", STAMP.pack(gate), name).hex().encode()


class Gate:
    """Admits each ticket once, because tickets travel in the clear."""

    def __init__(self, key: Key, gate: int) -> None:
        self._key, self._gate = key, STAMP.pack(gate)
        self._used: dict[bytes, None] = {}

    def admits(self, credentials: list[bytes]) -> bool:
        try:
            name, proof = credentials[0], bytes.fromhex(credentials[1].decode())
        except (ValueError, IndexError):
            return False
        if name in self._used or not self._key.proves(proof, "ticket", self._gate, name):
            return False
        self._used[name] = None
        if len(self._used) > _TICKETS_REMEMBERED:
            del self._used[next(iter(self._used))]
        return True
