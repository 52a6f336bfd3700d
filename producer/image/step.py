"""The function that `map` calls: it finds a sample's image and masks, and puts the results in their places."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from feedline.producer.image.boxes import Pixels
from feedline.producer.image.picture import is_picture, stored_values
from feedline.protocol.errors import ShapeError

Result = tuple[Pixels, list[Pixels]]  # An image and its masks.
BARE = (bytes, np.ndarray)


@dataclass(frozen=True, repr=False)
class Step:
    """Calls `work(image, masks, **settings)`. The image is as it came; masks are height × width × channel arrays."""

    work: Callable[..., Result]
    settings: dict[str, Any]
    channels_first: bool

    @property
    def __name__(self) -> str:
        return f"fl.image.{self.work.__name__.lstrip('_')}"

    def __repr__(self) -> str:
        settings = ", ".join(f"{name}={value!r}" for name, value in self.settings.items())
        return f"{self.__name__}({settings})"

    def __call__(self, sample: Any) -> Any:
        if isinstance(sample, BARE):  # Mostly so, and quicker to tell than a Mapping.
            return self._laid_out(self.work(sample, [], **self.settings)[0], flat=False)
        if isinstance(sample, Mapping):
            if "image" not in sample:
                raise ShapeError(
                    f'{self} found no "image" among the fields {list(sample)}. Choose one with .map(step, field=...).'
                )
            image, masks = self._apply(sample["image"], {"mask": sample.get("mask")})
            return {**sample, "image": image, **masks}
        if isinstance(sample, tuple | list) and sample:
            image, masks = self._apply(sample[0], dict(enumerate(sample[1:], 1)))
            fields = [image, *(masks.get(place, sample[place]) for place in range(1, len(sample)))]
            return getattr(sample, "_make", type(sample))(fields)
        return self._apply(sample, {})[0]

    def _apply(self, image: Any, others: dict[Any, Any]) -> tuple[Pixels, dict[Any, Pixels]]:
        masks = {key: stored_values(value) for key, value in others.items() if is_picture(value)}
        pixels, moved = self.work(image, [np.atleast_3d(mask) for mask in masks.values()], **self.settings)
        for key, mask in zip(masks, moved):
            masks[key] = self._laid_out(mask, flat=masks[key].ndim == 2)
        return self._laid_out(pixels, flat=False), masks

    def _laid_out(self, pixels: Pixels, *, flat: bool) -> Pixels:
        if flat:
            pixels = pixels[..., 0]
        elif self.channels_first:
            pixels = pixels.transpose(2, 0, 1)
        return pixels if pixels.flags.c_contiguous and pixels.flags.writeable else pixels.copy()
