"""Encoded pictures to upright Pillow images."""

from __future__ import annotations

import io
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from feedline.protocol.errors import FeedlineError
from feedline.protocol.extras import need

ORIENTATION_TAG = 0x0112
METADATA_KEYS = ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp")
# ImageOps.exif_transpose would also write the metadata again, which fails on some cameras' files.
TURNS = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_270",
    7: "TRANSVERSE",
    8: "ROTATE_90",
}


@contextmanager
def _decoding() -> Iterator[None]:
    unidentified = need("PIL", "images").UnidentifiedImageError
    try:
        yield
    except unidentified:
        raise FeedlineError("the picture is damaged, or in no format that Pillow knows") from None
    except Exception as error:  # Pillow's plugins raise OSError, SyntaxError, ValueError and more.
        raise FeedlineError(f"the picture can't be decoded: {error}") from None


def open_upright(data: bytes) -> Any:
    """Decode `data` in the mode that it was saved in, turned as its EXIF tag says."""
    if not data:
        raise FeedlineError("the picture is empty (0 bytes)")
    images = need("PIL.Image", "images")
    with _decoding():
        picture = images.open(io.BytesIO(data))
        picture.load()
        turn = TURNS.get(_orientation(picture))
        if turn:
            picture = picture.transpose(images.Transpose[turn])
            for key in METADATA_KEYS:  # So that user code which honours the tag doesn't turn it again.
                picture.info.pop(key, None)
    return picture


def _orientation(picture: Any) -> Any:
    try:
        return picture.getexif().get(ORIENTATION_TAG)
    except (SyntaxError, ValueError, struct.error):  # Damaged metadata doesn't spoil the pixels.
        return None


def exif_orientation(data: bytes) -> Any:
    with _decoding():
        return _orientation(need("PIL.Image", "images").open(io.BytesIO(data)))


def in_mode(picture: Any, mode: str) -> Any:
    """Convert a Pillow image to an 8-bit mode. 16-bit grey is scaled, where Pillow would clip it to white."""
    if picture.mode.startswith("I"):
        scaled = (np.asarray(picture).clip(0, 65535).astype(np.uint32) + 128) // 257
        picture = need("PIL.Image", "images").fromarray(scaled.astype(np.uint8))
    elif picture.mode == "P" and "transparency" in picture.info:
        picture = picture.convert("RGBA")  # Straight to RGB, Pillow warns.
    return picture if picture.mode == mode else picture.convert(mode)
