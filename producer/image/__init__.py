"""Steps for `map` that decode, resize and augment pictures.

Each takes encoded bytes, a PIL image or an array, and gives a height × width × channel array. It also takes a whole
sample: `(image, mask, ...)` or `{"image": ..., "mask": ...}`. Masks then move with the image and keep their ids.

    fl.image_folder("data/train").map(fl.image.random_resized_crop(224), field=0).map(fl.image.flip(), field=0)
"""

from feedline.producer.image.color import IMAGENET_MEAN, IMAGENET_STD, color_jitter, decode, normalize, standardize
from feedline.producer.image.geometry import (
    center_crop,
    flip,
    pad,
    random_crop,
    random_resized_crop,
    resize,
    rotate,
    warp,
)

__all__ = [
    "IMAGENET_MEAN",
    "IMAGENET_STD",
    "center_crop",
    "color_jitter",
    "decode",
    "flip",
    "normalize",
    "pad",
    "random_crop",
    "random_resized_crop",
    "resize",
    "rotate",
    "standardize",
    "warp",
]
