"""The Mersenne Twisters of `random` and `numpy.random`, seeded and swapped as memory.

Their own methods go word by word: 4 µs to seed one, and 7 and 25 µs to save them. A tiny row takes 0.3.
"""

from __future__ import annotations

import ctypes
import random
import struct
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.ciphers.aead import AESGCM

from feedline.protocol.errors import FeedlineError

_WORDS = 624
_PAGE = 16  # States for neighbouring positions are made in one call.
_NOTHING = bytes(4 * _WORDS * _PAGE - 16)  # The cipher's tag fills the last four words.
_NONCE = struct.Struct("<QQ").pack
_NORMAL = struct.Struct("id").pack  # Whether NumPy holds the second of a pair of normal draws, and that draw.
_scramble = AESGCM(bytes(16)).encrypt_into  # Only as a quick source of well-mixed bits.


def _memory(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address)).cast("B")


def _find(owner: object, field: bytes) -> slice:
    """Where in its own memory an object keeps these bytes. Nothing is written anywhere that wasn't found so."""
    at = _memory(id(owner), type(owner).__basicsize__).tobytes().find(field)
    if at < 0:
        raise FeedlineError(f"Feedline can't seed this version of {type(owner).__module__}. Please report it.")
    return slice(at, at + len(field))


def _field(owner: object, place: slice) -> memoryview:
    return _memory(id(owner) + place.start, place.stop - place.start)


@cache
def _places() -> tuple[slice, slice, slice]:
    python, numpy = random.Random(0), np.random.RandomState(0)
    python.random()
    *words, index = python.getstate()[1]
    numpy.set_state(("MT19937", words, index, 1, 0.1))
    return (
        _find(python, struct.pack(f"i{_WORDS}I", index, *words)),
        _find(numpy._bit_generator, struct.pack(f"{_WORDS}Ii", *words, index)),
        _find(numpy, _NORMAL(1, 0.1)),
    )


def of_python(
    generator: Any,
) -> tuple[Callable[[int, int], None], Callable[[], Any], Callable[[Any], None]]:
    """How to seed, save and restore a `random.Random`."""
    state = _field(generator, _places()[0])
    index, words = state[:4].cast("i"), state[4:]
    page, page_base, page_number = memoryview(bytearray(len(words) * _PAGE)), -1, -1
    seeded = [page[at : at + len(words)] for at in range(0, len(page), len(words))]

    def seed(base: int, position: int) -> None:
        nonlocal page_base, page_number
        if position // _PAGE != page_number or base != page_base:
            page_base, page_number = base, position // _PAGE
            _scramble(_NONCE(base, page_number), _NOTHING, None, page)
        words[:] = seeded[position % _PAGE]
        index[0], generator.gauss_next = 0, None

    def restore(saved: Any) -> None:
        state[:], generator.gauss_next = saved

    return seed, lambda: (state.tobytes(), generator.gauss_next), restore


def of_numpy(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], None]]:
    """How to save and restore a `RandomState`, whose bit generator a program may replace at any time."""
    bits = generator._bit_generator
    if type(bits) is not np.random.MT19937:
        return lambda: generator.get_state(legacy=False), generator.set_state
    state, normal = _field(bits, _places()[1]), _field(generator, _places()[2])

    def save() -> Any:
        if generator._bit_generator is bits:
            return state.tobytes(), normal.tobytes()
        return generator.get_state(legacy=False)

    def restore(saved: Any) -> None:
        if type(saved) is dict:
            generator.set_state(saved)
        else:
            with bits.lock:  # Another thread may be drawing, without the GIL.
                state[:], normal[:] = saved

    return save, restore
