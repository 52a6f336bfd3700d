"""Read CIFAR-10's binary layout with its usual distortions: python cifar10_binary.py [cifar-10-batches-bin]"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import feedline as fl

RECORD_BYTES = 1 + 3 * 32 * 32  # A label, then the red, green and blue planes.


def make_files(folder: str) -> str:
    """Random stand-ins for the five training files."""
    rng = np.random.default_rng(0)
    for number in range(1, 6):
        records = rng.integers(256, size=(100, RECORD_BYTES), dtype=np.uint8)
        records[:, 0] %= 10
        records.tofile(Path(folder, f"data_batch_{number}.bin"))
    return folder


def split(records):
    return records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1), records[:, 0].astype(np.int64)


with tempfile.TemporaryDirectory() as scratch:
    folder = sys.argv[1] if len(sys.argv) > 1 else make_files(scratch)
    train = (
        fl.read_records(f"{folder}/data_batch_*.bin", RECORD_BYTES)
        .shuffle(seed=0)
        .map_batches(split)
        .map(fl.image.random_crop(24), field=0)
        .map(fl.image.flip(), field=0)
        .map(fl.image.color_jitter(brightness=0.25, contrast=0.8), field=0)
        .map(fl.image.standardize(), field=0)
        .batch(128)
    )
    with fl.load(train) as loader:
        for images, labels in loader:
            print(f"{images.dtype} {images.shape}, deviation {images.std():.2f}, labels {labels[:5]}")
