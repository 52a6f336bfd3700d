"""Steps that move pixels, and move an image's masks with it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from feedline.producer.context import context
from feedline.producer.image import arguments
from feedline.producer.image.arguments import Numbers, Span
from feedline.producer.image.boxes import Box, Pixels, Size
from feedline.producer.image.picture import Picture
from feedline.producer.image.resample import INTERPOLATIONS, flipped, resized, warped
from feedline.producer.image.step import Result, Step
from feedline.protocol.errors import ShapeError, UsageError
from feedline.protocol.extras import need

CROP_ATTEMPTS = 10  # As in the Inception recipe.
TINY = 1e-6  # The least scale or ratio.

Fills = tuple[tuple[float, ...], tuple[float, ...]]  # For the image, and for masks.


def _opened(image: Any, masks: list[Pixels]) -> Picture:
    picture = Picture(image)
    for mask in masks:
        if mask.shape[:2] != picture.size:
            raise ShapeError(
                f"the image's height and width are {picture.size}, but its mask's are {mask.shape[:2]}. "
                "If that field isn't a mask, choose the image alone with .map(step, field=...)."
            )
    return picture


def _cut(picture: Picture, masks: list[Pixels], box: Box, size: Size, interpolation: str = "bilinear") -> Result:
    return picture.region(box, size, interpolation), [resized(box.of(mask), size, "nearest") for mask in masks]


def _fills(fill: Numbers, mask_fill: Numbers) -> Fills:
    return arguments.numbers("fill", fill), arguments.numbers("mask_fill", mask_fill)


def _fill_for(pixels: Pixels, name: str, values: tuple[float, ...]) -> Pixels:
    wanted = np.array(arguments.for_each_channel(name, values, pixels.shape[2]))
    with np.errstate(invalid="ignore"):
        fill = wanted.astype(pixels.dtype)
    if pixels.dtype.kind != "f" and not np.array_equal(fill, wanted):
        raise UsageError(f"{name}={', '.join(f'{value:g}' for value in values)} doesn't fit in {pixels.dtype} pixels")
    return fill


def resize(size: int | Sequence[int], *, interpolation: str = "bilinear", channels_first: bool = False) -> Step:
    """Resize to (height, width); or, given one number, make that the shorter side and keep the proportions."""
    sides = arguments.sides("size", size)
    settings = {
        "size": sides if np.size(size) == 2 else sides[0],
        "interpolation": arguments.one_of("interpolation", interpolation, INTERPOLATIONS),
    }
    return Step(_resize, settings, channels_first)


def _resize(image: Any, masks: list[Pixels], size: int | Size, interpolation: str) -> Result:
    picture = _opened(image, masks)
    height, width = picture.size
    if isinstance(size, int):
        size = height * size // min(height, width), width * size // min(height, width)
    return _cut(picture, masks, Box(0, 0, height, width), size, interpolation)


def _room(picture: Picture, size: Size) -> Size:
    room = picture.size[0] - size[0], picture.size[1] - size[1]
    if min(room) < 0:
        raise ShapeError(
            f"can't crop {size} from a picture whose height and width are {picture.size}. "
            f"Put fl.image.resize({max(size)}) or fl.image.pad(to={size}) before the crop."
        )
    return room


def center_crop(size: int | Sequence[int], *, channels_first: bool = False) -> Step:
    """Cut a square, or (height, width), from the middle."""
    return Step(_center_crop, {"size": arguments.sides("size", size)}, channels_first)


def _center_crop(image: Any, masks: list[Pixels], size: Size) -> Result:
    picture = _opened(image, masks)
    rows, columns = _room(picture, size)
    return _cut(picture, masks, Box(round(rows / 2), round(columns / 2), *size), size)  # Rounded as torchvision does.


def random_crop(size: int | Sequence[int], *, channels_first: bool = False) -> Step:
    """Cut a square, or (height, width), from a random place."""
    return Step(_random_crop, {"size": arguments.sides("size", size)}, channels_first)


def _anywhere(picture: Picture, size: Size) -> Box:
    rows, columns = _room(picture, size)
    down, across = context().rng.random(2).tolist()
    return Box(int(down * (rows + 1)), int(across * (columns + 1)), *size)


def _random_crop(image: Any, masks: list[Pixels], size: Size) -> Result:
    picture = _opened(image, masks)
    return _cut(picture, masks, _anywhere(picture, size), size)


def random_resized_crop(
    size: int | Sequence[int],
    *,
    scale: Span = (0.08, 1.0),
    ratio: Span = (3 / 4, 4 / 3),
    interpolation: str = "bilinear",
    channels_first: bool = False,
) -> Step:
    """Cut a random part and resize it. `scale` is its share of the area, and `ratio` its width over its height."""
    settings = {
        "size": arguments.sides("size", size),
        "scale": arguments.span("scale", scale, TINY, 1),
        "ratio": arguments.span("ratio", ratio, TINY),
        "interpolation": arguments.one_of("interpolation", interpolation, INTERPOLATIONS),
    }
    return Step(_random_resized_crop, settings, channels_first)


def _random_box(picture: Picture, scale: Span, ratio: Span) -> Box:
    rng = context().rng
    full_height, full_width = picture.size
    for _ in range(CROP_ATTEMPTS):
        area = full_height * full_width * (scale[0] + (scale[1] - scale[0]) * rng.random())
        aspect = ratio[0] * (ratio[1] / ratio[0]) ** rng.random()
        height, width = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < height <= full_height and 0 < width <= full_width:
            return _anywhere(picture, (height, width))
    height = max(1, min(full_height, round(full_width / ratio[0])))
    width = max(1, min(full_width, round(full_height * ratio[1])))
    return Box((full_height - height) // 2, (full_width - width) // 2, height, width)


def _random_resized_crop(
    image: Any, masks: list[Pixels], size: Size, scale: Span, ratio: Span, interpolation: str
) -> Result:
    picture = _opened(image, masks)
    return _cut(picture, masks, _random_box(picture, scale, ratio), size, interpolation)


def pad(
    padding: int | Sequence[int] = 0,
    *,
    to: int | Sequence[int] = 1,
    mode: str = "constant",
    fill: Numbers = 0,
    mask_fill: Numbers = 0,
    channels_first: bool = False,
) -> Step:
    """Add `padding` pixels, or (rows, columns), on every side, and more where needed to reach the size `to`.

    `mode` is "constant", which uses the fills, "edge" or "reflect".
    """
    settings = {
        "padding": arguments.sides("padding", padding, least=0),
        "to": arguments.sides("to", to),
        "mode": arguments.one_of("mode", mode, ("constant", "edge", "reflect")),
        "fills": _fills(fill, mask_fill),
    }
    return Step(_pad, settings, channels_first)


def _pad(image: Any, masks: list[Pixels], padding: Size, to: Size, mode: Any, fills: Fills) -> Result:
    picture = _opened(image, masks)
    rows, columns = (max(2 * each, least - side) for each, least, side in zip(padding, to, picture.size))
    inner = Box(rows // 2, columns // 2, *picture.size)

    def padded(pixels: Pixels, name: str, fill: tuple[float, ...]) -> Pixels:
        if mode != "constant":
            return np.pad(pixels, [(inner.top, rows - inner.top), (inner.left, columns - inner.left), (0, 0)], mode)
        canvas = np.empty((inner.height + rows, inner.width + columns, pixels.shape[2]), pixels.dtype)
        canvas[0] = _fill_for(pixels, name, fill)
        canvas[1:] = canvas[0]  # Whole rows copy far faster than one pixel broadcasts.
        inner.of(canvas)[:] = pixels
        return canvas

    return padded(picture.whole(), "fill", fills[0]), [padded(mask, "mask_fill", fills[1]) for mask in masks]


def flip(p: float = 0.5, *, vertical: bool = False, channels_first: bool = False) -> Step:
    """Swap left and right, or top and bottom, with probability `p`."""
    return Step(_flip, {"p": arguments.number("p", p, 0, 1), "vertical": vertical}, channels_first)


def _flip(image: Any, masks: list[Pixels], p: float, vertical: bool) -> Result:
    pixels = _opened(image, masks).whole()
    if context().rng.random() >= p:
        return pixels, masks
    return flipped(pixels, vertical=vertical), [flipped(mask, vertical=vertical) for mask in masks]


def rotate(degrees: Numbers, *, fill: Numbers = 0, mask_fill: Numbers = 0, channels_first: bool = False) -> Step:
    """Turn anticlockwise about the middle by a random angle, within ±`degrees` or in (least, most). The size stays."""
    return warp(degrees=degrees, fill=fill, mask_fill=mask_fill, channels_first=channels_first)


def warp(
    *,
    degrees: Numbers = 0,
    translate: Numbers = 0,
    scale: Numbers = 0,
    shear: Numbers = 0,
    perspective: float = 0,
    fill: Numbers = 0,
    mask_fill: Numbers = 0,
    channels_first: bool = False,
) -> Step:
    """Distort at random, resampling once. The size stays.

    The first four take the most change either way, or (least, most): `degrees` and `shear` as angles, `translate` as
    a share of each side, and `scale` as a factor, so that 0.1 means (0.9, 1.1). `perspective` moves each corner
    inwards by up to that share of half a side.
    """
    settings = {
        "degrees": arguments.span("degrees", degrees, around=0),
        "translate": arguments.span("translate", translate, -1, 1, around=0),
        "scale": arguments.span("scale", scale, TINY, around=1),
        "shear": arguments.span("shear", shear, -89, 89, around=0),
        "perspective": arguments.number("perspective", perspective, 0, 1),
        "fills": _fills(fill, mask_fill),
    }
    return Step(_warp, settings, channels_first)


def _random_matrix(size: Size, degrees: Span, translate: Span, scale: Span, shear: Span, perspective: float) -> Pixels:
    rng = context().rng
    extent = np.array(size[::-1], float)
    middle = (extent - 1) / 2
    angle, slant = math.radians(rng.uniform(*degrees)), math.tan(math.radians(rng.uniform(*shear)))
    cos, sin = math.cos(angle), math.sin(angle)
    matrix = np.eye(3)
    matrix[:2, :2] = rng.uniform(*scale) * np.array([[cos, sin + cos * slant], [-sin, cos - sin * slant]])
    matrix[:2, 2] = middle + rng.uniform(*translate, 2) * extent - matrix[:2, :2] @ middle
    if perspective:
        outwards = np.array([(-1, -1), (1, -1), (1, 1), (-1, 1)]) * extent / 2
        corners = middle + outwards, middle + outwards * (1 - rng.uniform(0, perspective, (4, 2)))
        matrix = need("cv2", "images").getPerspectiveTransform(*np.array(corners, np.float32)) @ matrix
    return matrix


def _warp(image: Any, masks: list[Pixels], fills: Fills, **ranges: Any) -> Result:
    picture = _opened(image, masks)
    pixels, matrix = picture.whole(), _random_matrix(picture.size, **ranges)
    return (
        warped(pixels, matrix, _fill_for(pixels, "fill", fills[0]), nearest=False),
        [warped(mask, matrix, _fill_for(mask, "mask_fill", fills[1]), nearest=True) for mask in masks],
    )
