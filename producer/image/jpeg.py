"""The fast path: decode only as much of a JPEG as a crop needs, and only as finely."""

from __future__ import annotations

import functools
import struct
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.producer.image.boxes import Box, Pixels, Size
from feedline.producer.image.decoding import exif_orientation
from feedline.producer.image.resample import flipped, resized, transposed
from feedline.protocol.extras import need

BASELINE, EXTENDED, PROGRESSIVE, SCAN, RESTART_INTERVAL, METADATA = 0xC0, 0xC1, 0xC2, 0xDA, 0xDD, 0xE1

# For each EXIF orientation, how stored pixels become upright: (mirror rows, mirror columns, then transpose).
TURNS = {
    2: (False, True, False),
    3: (True, True, False),
    4: (True, False, False),
    5: (False, False, True),
    6: (True, False, True),
    7: (True, True, True),
    8: (False, True, True),
}
UPRIGHT = (False, False, False)

# The decoder shrinks by averaging blocks, which aliases. Leaving this factor to the resizer's filter removes that.
LEFT_TO_RESIZER = 3
SMALLEST_SHRUNK_WIDTH = 16  # The decoder infers its scale from the size asked for, which is ambiguous below this.
ROWS_FOR_CHROMA = 4  # Colour is interpolated from rows below a crop.
LARGEST_PIXELS = 2**26  # Larger pictures go to Pillow, which refuses decompression bombs.
STOPPED_EARLY = "extraneous bytes before marker 0xd9"


@dataclass
class Jpeg:
    """An 8-bit grey or colour JPEG of which only the header has been read."""

    data: bytes
    stored: Size
    height_offset: int | None  # Where the header has the height; None if the rows don't come in one pass.
    turn: tuple[bool, bool, bool]

    @property
    def size(self) -> Size:
        return self.stored[::-1] if self.turn[2] else self.stored

    def region(self, box: Box, size: Size, interpolation: str) -> Pixels | None:
        """`box` of the upright picture as RGB of `size`. None if the decoder has any complaint, for Pillow to judge."""
        mirror_rows, mirror_columns, transpose = self.turn
        if transpose:
            box, size = Box(box.left, box.top, box.width, box.height), size[::-1]
        if mirror_rows:
            box = box._replace(top=self.stored[0] - box.top - box.height)
        if mirror_columns:
            box = box._replace(left=self.stored[1] - box.left - box.width)

        pixels = self._stored_region(box, size, interpolation)
        if pixels is None:
            return None
        if mirror_rows:
            pixels = flipped(pixels, vertical=True)
        if mirror_columns:
            pixels = flipped(pixels, vertical=False)
        cv2 = _libraries()[1]
        rgb: Pixels = cv2.cvtColor(transposed(pixels) if transpose else pixels, cv2.COLOR_RGBA2RGB)
        return rgb

    def _stored_region(self, box: Box, size: Size, interpolation: str) -> Pixels | None:
        spare = min(box.height / size[0], box.width / size[1]) / LEFT_TO_RESIZER
        shrink = 8 if spare >= 8 else 4 if spare >= 4 else 2 if spare >= 2 else 1  # Other scales decode slowly.
        if self.stored[1] < SMALLEST_SHRUNK_WIDTH:
            shrink = 1
        pixels = self._decode(box.top + box.height + ROWS_FOR_CHROMA * shrink, shrink)
        if pixels is None:
            return None
        if shrink == 1:
            return resized(box.of(pixels), size, interpolation)
        window = (box.left % shrink, box.top % shrink, box.width, box.height)
        covering = pixels[
            box.top // shrink : -(-(box.top + box.height) // shrink),
            box.left // shrink : -(-(box.left + box.width) // shrink),
        ]
        return resized(covering, size, interpolation, tuple(edge / shrink for edge in window))

    def _decode(self, rows: int, shrink: int) -> Pixels | None:
        """Decode at least the first `rows` rows, with a fourth channel: SIMD code is quicker on such pixels.

        The decoder has no way to stop early, so it is given a header with a smaller height. Having written those
        rows, it skips to the end-of-image marker and reports the skip. It reports only its first complaint, so that
        one also shows that the rows were sound and that the file isn't cut short.
        """
        data: bytes | bytearray = self.data
        height, width = self.stored
        if self.height_offset is not None and rows < height:
            height = rows
            data = bytearray(data)
            struct.pack_into(">H", data, self.height_offset, rows)
        pixels = np.empty((-(-height // shrink), -(-width // shrink), 4), np.uint8)
        decode = _libraries()[0].decode_jpeg
        try:
            decode(data, "rgbx", min_height=pixels.shape[0], min_width=pixels.shape[1], buffer=pixels, strict=True)
        except ValueError as complaint:
            if height == self.stored[0] or not str(complaint).endswith(STOPPED_EARLY):
                return None
        return pixels


@functools.cache
def _libraries() -> tuple[Any, Any]:
    return need("simplejpeg", "images"), need("cv2", "images")


def _segments(data: bytes) -> dict[int, int]:
    """Where the content of each kind of segment begins, up to the first scan."""
    found: dict[int, int] = {}
    position = 2
    while SCAN not in found and position + 10 <= len(data) and data[position] == 0xFF:
        marker, length = struct.unpack_from(">xBH", data, position)
        found[marker] = position + 4
        position += 2 + length
    return found


def read_header(data: bytes) -> Jpeg | None:
    """None for other formats, and for rare or damaged JPEGs."""
    if not data.startswith(b"\xff\xd8"):
        return None
    segments = _segments(data)
    frame = segments.get(BASELINE) or segments.get(EXTENDED) or segments.get(PROGRESSIVE)
    if frame is None or SCAN not in segments:
        return None
    bits, height, width, channels = struct.unpack_from(">BHHB", data, frame)
    if bits != 8 or channels not in (1, 3) or not 0 < height * width <= LARGEST_PIXELS:
        return None
    # With restart markers, a skip could also mean damage half-way.
    one_pass = PROGRESSIVE not in segments and RESTART_INTERVAL not in segments and data[segments[SCAN]] == channels
    turn = TURNS.get(exif_orientation(data), UPRIGHT) if METADATA in segments else UPRIGHT
    return Jpeg(data, (height, width), frame + 1 if one_pass else None, turn)
