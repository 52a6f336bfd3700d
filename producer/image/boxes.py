"""Sizes and rectangles of pixels."""

from __future__ import annotations

from typing import Any, NamedTuple

from numpy.typing import NDArray

Pixels = NDArray[Any]  # Height × width × channel.
Size = tuple[int, int]  # Height, width.


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int

    @property
    def size(self) -> Size:
        return self.height, self.width

    def of(self, pixels: Pixels) -> Pixels:
        return pixels[self.top : self.top + self.height, self.left : self.left + self.width]
