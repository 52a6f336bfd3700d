"""Pictures made for tests."""

import io

import numpy as np
from PIL import Image


def photo(height, width, seed=0):
    """Smooth colour with a little grain, which compresses as a photograph does."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (height // 24 + 2, width // 24 + 2, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.BICUBIC))
    return (smooth + rng.integers(-12, 13, (height, width, 1))).clip(0, 255).astype(np.uint8)


def encoded(picture, format="JPEG", *, orientation=None, **options):
    if orientation is not None:
        options["exif"] = Image.Exif()
        options["exif"][0x0112] = orientation
    file = io.BytesIO()
    (Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture).save(file, format, **options)
    return file.getvalue()


def write_pictures(root, *names):
    """A small picture under each name; the nth is n + 16 pixels wide, so a test can tell which one it was given."""
    for place, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(encoded(photo(16, 16 + place, place)))
    return root


def difference(one, other):
    assert np.shape(one) == np.shape(other)
    return np.abs(np.asarray(one, float) - np.asarray(other, float))
