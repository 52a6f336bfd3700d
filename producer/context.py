"""`fl.context()`, and the seeding of every generator that user code may draw from."""

from __future__ import annotations

import hashlib
import json
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from feedline.producer import twister
from feedline.protocol.order import NO_PARAMS

_ODD = 0x9E3779B1  # Multiplying by it gives each position of an epoch its own 32-bit seed.


def derive(*parts: object) -> int:
    """A 64-bit seed from numbers and labels."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=8).digest(), "little")


class Context:
    """What user code may know of the sample being made."""

    def __init__(self, epoch: int = 0, params: str = NO_PARAMS, seed: int | None = None) -> None:
        self.epoch = epoch
        self.params: dict[str, Any] = {} if params == NO_PARAMS else json.loads(params)
        self.params_text = params
        self._seed = seed
        self._branches = 0
        self._position = 0
        self._rng: np.random.Generator | None = None

    @property
    def rng(self) -> np.random.Generator:
        """A generator whose draws repeat with the pipeline's seed and the epoch."""
        if self._rng is None:
            seed = None if self._seed is None else self._seed << 64 | self._position
            self._rng = np.random.Generator(np.random.PCG64(seed))
        return self._rng

    def branch(self) -> Context:
        """The same epoch and params, with random numbers that don't depend on what is drawn here."""
        self._branches += 1
        return Context(self.epoch, self.params_text, derive(self._seed, self._branches))


class _Now:
    """Holds the current context. Steps swap it around each call of user code, and a function to do so costs more."""

    __slots__ = ("context",)

    def __init__(self) -> None:
        self.context = Context()


NOW = _Now()


def context() -> Context:
    """In a pipeline's code: `.rng`, `.epoch` and `.params`. Elsewhere: an unseeded generator, epoch 0 and no params."""
    return NOW.context


class Die(NamedTuple):
    """One source of random numbers."""

    seed: Callable[[int, int], object]  # From a base and a position.
    draw: Callable[[], object]  # Differs if anything was drawn since seeding.
    save: Callable[[], Any]
    restore: Callable[[Any], object]


def _seed_context(base: int, position: int) -> None:
    _restore_context((base, position, None))


def _save_context() -> Any:
    current = NOW.context
    return current._seed, current._position, current._rng


def _restore_context(state: Any) -> None:
    current = NOW.context
    current._seed, current._position, current._rng = state


_CONTEXT_DIE = Die(_seed_context, lambda: NOW.context._rng is None, _save_context, _restore_context)


def die_for(generator: Any) -> Die | None:
    """How to seed `generator`, if it is one."""
    if generator is random or type(generator) is random.Random:
        seed, save, restore = twister.of_python(getattr(generator, "_inst", generator))
        return Die(seed, generator.random, save, restore)
    if generator is np.random or isinstance(generator, np.random.RandomState):
        reseed = generator.seed
        return Die(
            lambda base, at: reseed((base + at * _ODD) & 0xFFFFFFFF),
            generator.random,
            *twister.of_numpy(np.random.mtrand._rand if generator is np.random else generator),
        )
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return Die(
            lambda base, at: setattr(bits, "state", type(bits)(base << 64 | at).state),
            bits.random_raw,
            lambda: bits.state,
            lambda state: setattr(bits, "state", state),
        )
    if type(generator) is getattr(sys.modules.get("torch"), "Generator", None):
        return Die(
            lambda base, at: generator.manual_seed((base + at * _ODD) & 0xFFFFFFFF),
            lambda: generator.get_state().numpy().tobytes(),
            generator.get_state,
            generator.set_state,
        )
    return None


class Dice:
    """The global generators, `context().rng`, and any that the pipeline's own objects keep."""

    def __init__(self, kept: Iterable[Any] = ()) -> None:
        self.knows_torch = "torch" in sys.modules
        generators = {"random": random, "numpy": np.random, **{f"kept {n}": one for n, one in enumerate(kept)}}
        if self.knows_torch:
            generators["torch"] = sys.modules["torch"].default_generator
        self.all = {"context": _CONTEXT_DIE, **{name: die for name, one in generators.items() if (die := die_for(one))}}
        self._saves, self._restores = (
            [die.save for die in self.all.values()],
            [die.restore for die in self.all.values()],
        )

    def seeder(self, key: int, names: Iterable[str] | None = None) -> Callable[[int], object]:
        """A function that seeds the named dice, or all, for a position."""
        seeds = [(self.all[name].seed, derive(key, name)) for name in (self.all if names is None else names)]
        if len(seeds) == 1:
            return partial(seeds[0][0], seeds[0][1])

        def seed_all(position: int) -> None:
            for seed, base in seeds:
                seed(base, position)

        return seed_all

    def watch(self, seed: Callable[[int], object], position: int, names: list[str]) -> Callable[[], set[str]]:
        """Seed for `position`. The result tells which of the named dice were drawn from since, and spoils them."""
        seed(position)
        untouched = {name: self.all[name].draw() for name in names}
        seed(position)
        return lambda: {name for name, value in untouched.items() if self.all[name].draw() != value}

    def save(self) -> list[Any]:
        return [save() for save in self._saves]

    def restore(self, states: list[Any]) -> None:
        for restore, state in zip(self._restores, states):
            restore(state)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Put every generator back as it was."""
        states = self.save()
        try:
            yield
        finally:
            self.restore(states)


@contextmanager
def within(inner: Context) -> Iterator[None]:
    outer, NOW.context = NOW.context, inner
    try:
        yield
    finally:
        NOW.context = outer
