"""Finds which step a pipeline's time goes to, by looking at the stack now and then. Rows pay nothing for it."""

from __future__ import annotations

import os
import random
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from types import CodeType, FrameType
from typing import Any

from feedline.producer.calls import name_of
from feedline.producer.node import Node, sendable
from feedline.producer.reader import Reader
from feedline.protocol.gauges import GAUGE_S, MAX_STEPS, Spent

OURS = "Feedline's own code"
_PERIOD_S = 0.1
_HERE = os.path.dirname(__file__)
# A frame in one of these is between steps: a user's function further out is only waiting for its input.
_BETWEEN_STEPS = {
    os.path.join(_HERE, f"{name}.py")
    for name in ("calls", "column_steps", "grouped", "joined", "live", "rows", "stacking", "steps", "tasks")
}


def _callables(node: Node) -> Iterator[tuple[Any, str]]:
    for part in node.walk():
        for fn in filter(callable, (getattr(part, name, None) for name in ("fn", "collate_fn", "length"))):
            code = getattr(fn, "__code__", None)
            anonymous = code and name_of(fn) == "<lambda>"
            where = f" at {os.path.basename(code.co_filename)}:{code.co_firstlineno}" if code and anonymous else ""
            yield fn, f"`{name_of(fn).strip('<>')}`{where}"
        items = getattr(part, "items", None)
        for method in ("__getitem__", "columns") if isinstance(items, Reader) else ("__getitem__",):
            if hasattr(getattr(items, method, None), "__code__"):
                yield getattr(items, method), f"reading `{type(items).__name__.lstrip('_')}`"


class Steps:
    """Tells from a stack which of a pipeline's steps is running."""

    def __init__(self, node: Node) -> None:
        self._coded: dict[CodeType, dict[int, str]] = defaultdict(dict)  # Then by `self`, since objects share code.
        self._native: dict[int, str] = {}  # They have no frame.
        for fn, label in list(_callables(node))[:MAX_STEPS]:
            inner = fn
            while isinstance(inner, partial):
                inner = inner.func
            owner = getattr(inner, "__self__", inner)
            code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
            if isinstance(code, CodeType):
                self._coded[code][id(owner)] = sendable(label, 200)
            else:
                self._native[id(fn)] = sendable(label, 200)

    def at(self, frame: FrameType | None) -> str:
        while frame:
            code = frame.f_code
            if labels := self._coded.get(code):
                owner = frame.f_locals.get("self") if len(labels) > 1 and "self" in code.co_varnames else None
                return labels.get(id(owner)) or next(iter(labels.values()))
            if code.co_filename in _BETWEEN_STEPS:
                called = map(id, map(frame.f_locals.get, ("call", "fn"))) if self._native else ()
                return next((self._native[key] for key in called if key in self._native), OURS)
            frame = frame.f_back
        return OURS


class Sampler:
    """Watches the thread that makes it, for as long as `stream` names one."""

    def __init__(self, nodes: Mapping[str, Node], period_s: float = _PERIOD_S) -> None:
        self.stream: str | None = None
        self._steps, self._period_s = {name: Steps(node) for name, node in nodes.items()}, period_s
        self._watched, self._task = threading.get_ident(), threading.get_native_id()
        self._seconds: dict[str, dict[str, float]] = {}
        self._told_at, self._queued_s = time.monotonic(), self._read_queued_s()
        self._closed = False
        self._thread = threading.Thread(target=self._run, name="feedline-sampler", daemon=True)
        self._thread.start()

    def _run(self) -> None:
        jitter, last = random.Random(0), time.monotonic()  # The global generator belongs to the rows.
        while not self._closed:
            pause_s = self._period_s * jitter.uniform(0.5, 1.5)
            time.sleep(pause_s)
            usual_s = sys.getswitchinterval()
            if self.stream and time.monotonic() - last < pause_s + 2 * usual_s:
                # This thread got the GIL where the other let go of it, and would blame the steps that do so. For a
                # fair look, wake once more and take it at once. After one long native call, this is the place already.
                sys.setswitchinterval(1e-6)
                time.sleep(jitter.uniform(0.0005, 0.002))
                self._look(time.monotonic() - last)
                sys.setswitchinterval(usual_s + 1e-9)  # It is rounded down to microseconds.
            else:
                self._look(time.monotonic() - last)
            last = time.monotonic()

    def _look(self, seconds: float) -> None:
        if stream := self.stream:
            step = self._steps[stream].at(sys._current_frames().get(self._watched))
            steps = self._seconds.setdefault(stream, {})
            steps[step] = steps.get(step, 0.0) + seconds

    def _read_queued_s(self) -> float:
        with suppress(OSError), open(f"/proc/self/task/{self._task}/schedstat") as file:
            return int(file.read().split()[1]) / 1e9
        return 0.0

    def due(self) -> list[Spent]:
        return self.take() if time.monotonic() - self._told_at >= GAUGE_S else []

    def take(self) -> list[Spent]:
        """What was seen since the last call."""
        taken, self._seconds, before_s = self._seconds, {}, self._queued_s
        self._told_at, self._queued_s = time.monotonic(), self._read_queued_s()
        seen = [(stream, steps.copy()) for stream, steps in taken.copy().items()]
        total_s = sum(sum(steps.values()) for _, steps in seen)
        queued = min(1.0, max(0.0, self._queued_s - before_s) / total_s) if total_s else 0.0
        return [Spent(stream, steps, queued * sum(steps.values())) for stream, steps in seen]

    def close(self) -> None:
        self._closed = True
        self._thread.join()
