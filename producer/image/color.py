"""Steps that give or change an image's values, and leave those of its masks alone."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from feedline.producer.context import context
from feedline.producer.image import arguments
from feedline.producer.image.arguments import Numbers, Span
from feedline.producer.image.boxes import Pixels
from feedline.producer.image.decoding import in_mode, open_upright
from feedline.producer.image.picture import ENCODED, Picture, is_pillow, stored_values
from feedline.producer.image.resample import to_dtype
from feedline.producer.image.step import Result, Step
from feedline.protocol.errors import ShapeError
from feedline.protocol.extras import need

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)

LUMA = np.array([0.299, 0.587, 0.114])  # ITU-R BT.601, as in JPEG and Pillow.
TO_GREY = np.tile(LUMA, (3, 1))


def _white(pixels: Pixels) -> float:
    """The value of full brightness."""
    if pixels.dtype.kind == "f":
        return 1.0
    if pixels.dtype not in (np.uint8, np.uint16):
        raise ShapeError(f"{pixels.dtype} pixels have no known range. Convert them to uint8, uint16 or floats first.")
    return float(np.iinfo(pixels.dtype).max)


def decode(mode: str | None = "RGB", *, channels_first: bool = False) -> Step:
    """Give an upright uint8 array in `mode`: "RGB", "RGBA" or "L". None keeps the stored values and their dtype."""
    return Step(_decode, {"mode": arguments.one_of("mode", mode, ("RGB", "RGBA", "L", None))}, channels_first)


def _decode(image: Any, masks: list[Pixels], mode: str | None) -> Result:
    if mode is None:
        return np.atleast_3d(stored_values(image)), masks
    if isinstance(image, ENCODED):
        if mode == "RGB":
            return Picture(image).whole(), masks
        image = open_upright(bytes(image))
    elif not is_pillow(image):
        pixels = Picture(image).whole()
        if pixels.shape[2] > 4:
            raise ShapeError(f"a picture with {pixels.shape[2]} channels can't become {mode}. Select channels first.")
        if pixels.dtype != np.uint8:
            pixels = to_dtype(pixels * (255 / _white(pixels)), np.dtype(np.uint8))
        image = need("PIL.Image", "images").fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    return np.atleast_3d(np.asarray(in_mode(image, mode))), masks


def color_jitter(
    brightness: Numbers = 0,
    contrast: Numbers = 0,
    saturation: Numbers = 0,
    hue: Numbers = 0,
    *,
    channels_first: bool = False,
) -> Step:
    """Change colours by random amounts, in a random order. Floats are taken to be in [0, 1]; alpha is kept.

    The first three are factors: 0.4 means one from (0.6, 1.4). `hue` is a share of the colour wheel, up to 0.5.
    """
    settings = {
        "brightness": arguments.span("brightness", brightness, 0, around=1),
        "contrast": arguments.span("contrast", contrast, 0, around=1),
        "saturation": arguments.span("saturation", saturation, 0, around=1),
        "hue": arguments.span("hue", hue, -0.5, 0.5, around=0),
    }
    return Step(_color_jitter, settings, channels_first)


def _mixed(rgb: Pixels, matrix: Pixels, offset: float = 0) -> Pixels:
    mixed: Pixels = need("cv2", "images").transform(rgb, np.column_stack([matrix, np.full(3, offset)]))
    return mixed if rgb.dtype == np.uint8 else mixed.clip(0, 1, out=mixed)


def _hue_turned(rgb: Pixels, share: float) -> Pixels:
    cv2 = need("cv2", "images")
    wheel = 180 if rgb.dtype == np.uint8 else 360  # OpenCV's units.
    hue, *others = cv2.split(cv2.cvtColor(rgb, cv2.COLOR_RGB2HSV))
    if rgb.dtype == np.uint8:
        hue = cv2.LUT(hue, ((np.arange(256) + round(share * wheel)) % wheel).astype(np.uint8))
    else:
        hue = (hue + np.float32(share * wheel)) % wheel
    turned: Pixels = cv2.cvtColor(cv2.merge([hue, *others]), cv2.COLOR_HSV2RGB)
    return turned


def _jittered(rgb: Pixels, change: str, amount: float) -> Pixels:
    if change == "hue":
        return _hue_turned(rgb, amount) if amount else rgb
    if amount == 1:
        return rgb
    scaling = amount * np.eye(3)
    if change == "contrast":
        return _mixed(rgb, scaling, (1 - amount) * (LUMA @ need("cv2", "images").mean(rgb)[:3]))
    return _mixed(rgb, scaling + (1 - amount) * TO_GREY if change == "saturation" else scaling)


def _color_jitter(image: Any, masks: list[Pixels], **changes: Span) -> Result:
    pixels, rng = Picture(image).whole(), context().rng
    channels, white = pixels.shape[2], _white(pixels)
    if channels > 4:
        raise ShapeError(f"color_jitter takes grey or RGB pictures, with or without alpha, not {channels} channels")
    if white == 1 and (pixels.min() < -0.5 or pixels.max() > 1.5):  # Sharp filters overshoot a little.
        raise ShapeError("color_jitter takes floats in [0, 1]. Put it before normalize or standardize.")
    colours = 3 if channels >= 3 else 1
    rgb = pixels[..., :3] if colours == 3 else pixels[..., :1].repeat(3, axis=2)
    if pixels.dtype != np.uint8:
        rgb = rgb.astype(np.float32) / np.float32(white)

    amounts = [(change, rng.uniform(*span)) for change, span in changes.items()]
    for place in rng.permutation(len(amounts)):
        rgb = _jittered(rgb, *amounts[place])

    if pixels.dtype != np.uint8:
        rgb = to_dtype(rgb * white, pixels.dtype)
    return rgb if channels == 3 else np.concatenate([rgb[..., :colours], pixels[..., colours:]], axis=2), masks


def normalize(mean: Numbers = 0.0, std: Numbers = 1.0, *, channels_first: bool = False) -> Step:
    """Give float32 `(x - mean) / std`, with one value or one for each channel. Integers first go to [0, 1]."""
    settings = {"mean": arguments.numbers("mean", mean), "std": arguments.numbers("std", std, 1e-12)}
    return Step(_normalize, settings, channels_first)


def _normalize(image: Any, masks: list[Pixels], mean: tuple[float, ...], std: tuple[float, ...]) -> Result:
    pixels = Picture(image).whole()
    height, width, channels = pixels.shape
    means = np.array(arguments.for_each_channel("mean", mean, channels))
    deviations = np.array(arguments.for_each_channel("std", std, channels))
    if pixels.dtype.kind != "f" and means.max() > 1:
        raise ShapeError(f"normalize scales integers to [0, 1] first, so mean={mean} is too large. Divide by 255.")
    # NumPy is several times as fast over whole rows as over an axis of three.
    rows = pixels.astype(np.float32, order="C").reshape(height, -1)
    rows *= np.tile(1 / (_white(pixels) * deviations), (width, 1)).astype(np.float32).ravel()
    rows -= np.tile(means / deviations, (width, 1)).astype(np.float32).ravel()
    return rows.reshape(pixels.shape), masks


def standardize(*, channels_first: bool = False) -> Step:
    """Give float32 with mean 0 and variance 1 over each picture. One of a single value becomes all 0."""
    return Step(_standardize, {}, channels_first)


def _standardize(image: Any, masks: list[Pixels]) -> Result:
    pixels = Picture(image).whole()
    values = pixels.astype(np.float32)
    values -= np.float32(values.mean(dtype=np.float64))
    values /= math.sqrt(np.square(values).mean()) or 1.0
    return values, masks
