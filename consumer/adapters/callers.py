"""Finding a trainer among our callers, for the facts that it passes to no loader."""

from __future__ import annotations

import sys
from types import FrameType

_DEEPEST = 12


def calling_method(packages: tuple[str, ...], cls: str) -> FrameType | None:
    """The nearest call, in one of those packages, of a method of an object whose class or base is named `cls`."""
    frame = sys._getframe(1).f_back
    for _ in range(_DEEPEST):
        if frame is None:
            break
        inside = str(frame.f_globals.get("__name__")).partition(".")[0] in packages
        if inside and any(base.__name__ == cls for base in type(frame.f_locals.get("self")).__mro__):
            return frame
        frame = frame.f_back
    return None
