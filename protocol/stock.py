"""An arena whose chunks are freed when nothing refers to them any more."""

from __future__ import annotations

import mmap
import os
import weakref
from collections import deque
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from feedline.protocol.chunk import Slot, aligned, chunk_bytes, read_chunk
from feedline.protocol.dtypes import Array
from feedline.protocol.errors import FeedlineError
from feedline.protocol.limits import MIB
from feedline.protocol.memory import STAMP, shared_file
from feedline.protocol.messages import Place
from feedline.protocol.space import Space
from feedline.protocol.table import Table
from feedline.protocol.text import show_bytes

_IDLE_BYTES = 128 * MIB  # Free pages that are kept, since used ones fill ten times faster than fresh ones.


class Parcel(NamedTuple):
    """One chunk's bytes. They stay for as long as `memory`, or any view of it, is referred to."""

    memory: Array
    place: Place | None = None

    @property
    def size(self) -> int:
        return len(self.memory)

    def table(self) -> Table:
        return read_chunk(self.memory)


class Stock:
    """For one thread at a time, though any may drop a parcel. Only the pages in use take memory."""

    def __init__(self, holder: int, size: int) -> None:
        self.holder = self._last_stamp = holder
        self.fd = shared_file(size)
        self._map = mmap.mmap(self.fd, 0)
        self._space = Space(size)
        self._dropped: deque[Place] = deque()
        self._used = self._peak = 0

    @property
    def used(self) -> int:
        self._reclaim()
        return self._used

    def _reclaim(self) -> None:
        while self._dropped:
            place = self._dropped.popleft()
            STAMP.pack_into(self._map, place.offset, 0)
            self._space.give(place.offset, place.size)
            self._used -= aligned(place.size)

    def take(self, size: int) -> Parcel:
        """Room for a chunk. Its first eight bytes are the stamp, and must be left alone."""
        self._reclaim()
        offset = self._space.take(size)
        if offset is None:
            raise FeedlineError(f"there is no room for {show_bytes(size)} more in shared memory")
        self._last_stamp += 1
        STAMP.pack_into(self._map, offset, self._last_stamp)
        place = Place(self.holder, offset, size, self._last_stamp)
        memory = np.frombuffer(self._map, np.uint8, size, offset)
        weakref.finalize(memory, self._dropped.append, place).atexit = False
        self._used += aligned(size)
        self._peak = max(self._peak, self._used)
        return Parcel(memory, place)

    def pack(self, table: Table) -> Parcel:
        parcel = self.take(chunk_bytes(table))
        used = Slot(parcel.memory).write(table)
        parcel.memory[used:] = 0
        return parcel

    def adopt(self, parcel: Parcel) -> Parcel:
        """The parcel if it is in this stock, else a copy that is."""
        if parcel.place and parcel.place.holder == self.holder:
            return parcel
        copy = self.take(parcel.size)
        copy.memory[STAMP.size :] = parcel.memory[STAMP.size :]
        return copy

    def trim(self) -> None:
        """Give pages back to the system, once many are idle."""
        if self._peak - self.used > max(_IDLE_BYTES, self._used) and hasattr(mmap, "MADV_REMOVE"):
            self._peak = self._used
            for start, stop in self._space.free:
                start += -start % mmap.PAGESIZE
                if stop - start >= MIB:
                    with suppress(OSError):
                        self._map.madvise(mmap.MADV_REMOVE, start, stop - stop % mmap.PAGESIZE - start)

    def close(self) -> None:
        """The memory stays as it is for whoever still maps it."""
        os.close(self.fd)
