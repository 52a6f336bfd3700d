"""A grid of a pipeline's pictures, each with its label, to judge augmentation by eye."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from feedline.protocol.dtypes import Array
from feedline.protocol.errors import FeedlineError
from feedline.protocol.extras import need
from feedline.protocol.tensors import from_torch
from feedline.protocol.text import plain
from feedline.protocol.values import Sample, kind_of

TILES = 32
_ACROSS, _SIDE, _CAPTION, _GAP = 8, 160, 16, 4
_CHANNELS = (1, 3, 4)


def _leaves(sample: Sample) -> Iterator[Any]:
    if isinstance(sample, dict | tuple | list):
        for item in sample.values() if isinstance(sample, dict) else sample:
            yield from _leaves(item)
    else:
        yield from_torch(sample) if kind_of(sample) == "tensor" else sample


def _pictures(leaf: Any) -> list[Array]:
    """As height × width × channel. A batch or a clip gives several."""
    if not isinstance(leaf, np.ndarray) or not 2 <= leaf.ndim <= 4 or not leaf.size or leaf.dtype.kind in "cmMOSTU":
        return []
    if leaf.ndim == 2:
        return [leaf[..., None]] if min(leaf.shape) > 4 else []
    if leaf.ndim == 3 and leaf.shape[2] in _CHANNELS:
        return [leaf]
    if leaf.ndim == 3 and leaf.shape[0] in _CHANNELS:
        return [leaf.transpose(1, 2, 0)]
    return [picture for part in leaf[:TILES] for picture in _pictures(part)]


def _as_bytes(picture: Array) -> Array:
    """Colour bytes are shown as they are. Normalised pictures and masks are stretched to their own range."""
    picture = picture[..., :3]
    if picture.dtype != np.uint8 or (picture.shape[2] == 1 and picture.max() < 32):
        values = np.nan_to_num(picture.astype(np.float64), posinf=0, neginf=0)
        low, high = (0, 1) if values.min() >= 0 and values.max() <= 1 else (values.min(), values.max())
        picture = np.rint(255 * (values - low) / (high - low or 1)).astype(np.uint8)
    return np.ascontiguousarray(np.broadcast_to(picture, (*picture.shape[:2], 3)))


def _tiles(samples: Iterable[Sample]) -> Iterator[tuple[Array, str]]:
    for sample in samples:
        leaves = list(_leaves(sample))
        labels = [leaf for leaf in leaves if isinstance(leaf, str | int | np.integer)]
        caption = " ".join(plain(label) for label in labels)
        yield from ((picture, caption) for leaf in leaves for picture in _pictures(leaf))


def draw(samples: Iterable[Sample], path: Path) -> int:
    """Returns how many pictures it drew."""
    image, drawing = need("PIL.Image", "images"), need("PIL.ImageDraw", "images")
    tiles = [tile for _, tile in zip(range(TILES), _tiles(samples))]
    if not tiles:
        raise FeedlineError("--images found no picture in the samples. Decode them first, as fl.image's steps do.")
    across, width, height = min(_ACROSS, len(tiles)), _SIDE + _GAP, _SIDE + _CAPTION + _GAP
    sheet = image.new("RGB", (across * width + _GAP, math.ceil(len(tiles) / across) * height + _GAP), (32, 32, 32))
    for number, (picture, caption) in enumerate(tiles):
        scale = _SIDE / max(picture.shape[:2])
        size = [max(1, round(side * scale)) for side in picture.shape[1::-1]]
        resampling = image.Resampling.NEAREST if scale > 1 else image.Resampling.LANCZOS
        tile = image.new("RGB", (_SIDE, _SIDE + _CAPTION), (32, 32, 32))
        shown = image.fromarray(_as_bytes(picture)).resize(size, resampling)
        tile.paste(shown, ((_SIDE - size[0]) // 2, (_SIDE - size[1]) // 2))
        drawing.Draw(tile).text((1, _SIDE + 2), caption[:60], fill="white")
        sheet.paste(tile, (_GAP + number % across * width, _GAP + number // across * height))
    try:
        sheet.save(path)
    except (OSError, ValueError) as error:
        raise FeedlineError(f"can't write {path}: {error}. Name a file such as sheet.png.") from None
    return len(tiles)
