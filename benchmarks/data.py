"""The data that every system is timed on."""

import atexit
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.plan import Settings

WORKERS = 2
EPOCH_ROWS = 10_000_000
POOL_ROWS = 512
ARRAY_ROWS = 1_000_000
SHARDS = 1024
SHARD_ROWS = 8192
TOKEN_LENGTHS = (16, 512)
BUCKET_BOUNDARIES = [64, 128, 256, 384]
PHOTO_SIDE = 224

ROWS = {"large": ((3, 224, 224), "uint8"), "small": ((3, 32, 32), "uint8"), "tiny": ((16,), "float32")}
BATCH_SIZES = {
    "large": 64,
    "small": 128,
    "tiny": 256,
    "arrays": 256,
    "photos": 64,
    "uneven": 16,
    "generators": 128,
    "padded": 32,
    "bucketed": 32,
}

Labelled = tuple[np.ndarray, int]


@cache
def random_rows(size: str, count: int) -> np.ndarray:
    shape, dtype = ROWS[size]
    # Drawn as int64 on purpose. Freeing a block of some megabytes raises glibc's thresholds, as in any real job.
    # Until then it returns each small batch's pages to the system, which halves tensorpack's rate.
    return np.random.default_rng(0).integers(256, size=(count, *shape)).astype(dtype)


class ReadyRows:
    """An indexed data set that hands out rows of a pool, with the index as the label."""

    def __init__(self, size: str, length: int = EPOCH_ROWS) -> None:
        self.pool = random_rows(size, POOL_ROWS)
        self.length = length

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Labelled:
        return self.pool[index % POOL_ROWS], index


class UnevenRows(ReadyRows):
    """The first worker to read a row is ten times as slow as the others."""

    def __init__(self) -> None:
        super().__init__("small")
        self.claim = os.path.join(tempfile.mkdtemp(), "slow")
        self.row_s = 0.0
        atexit.register(shutil.rmtree, os.path.dirname(self.claim))

    def __getitem__(self, index: int) -> Labelled:
        if not self.row_s:
            try:
                os.mkdir(self.claim)
                self.row_s = 0.01
            except FileExistsError:
                self.row_s = 0.001
        time.sleep(self.row_s)
        return super().__getitem__(index)


def find_photos(folder: str) -> list[Path]:
    return sorted(path for path in Path(folder).rglob("*") if path.suffix.lower() in {".jpg", ".jpeg"})


class Photos:
    """A folder's JPEG files, over and over, each cropped at random to 8% to 100% of its area and resized."""

    def __init__(self, folder: str) -> None:
        self.paths = find_photos(folder)

    def __len__(self) -> int:
        return EPOCH_ROWS

    def __getitem__(self, index: int) -> Labelled:
        from PIL import Image

        photo = Image.open(self.paths[index % len(self.paths)]).convert("RGB")
        scale = np.random.uniform(0.08, 1) ** 0.5
        width, height = int(photo.width * scale), int(photo.height * scale)
        left, top = np.random.randint(photo.width - width + 1), np.random.randint(photo.height - height + 1)
        crop = photo.crop((left, top, left + width, top + height))
        return np.array(crop.resize((PHOTO_SIDE, PHOTO_SIDE), Image.Resampling.BILINEAR)), index


def indexed_data(work: str, settings: Settings) -> ReadyRows | Photos:
    if work == "photos":
        assert settings.photos is not None
        return Photos(settings.photos)
    return UnevenRows() if work == "uneven" else ReadyRows(work)


def tiny_arrays() -> tuple[np.ndarray, np.ndarray]:
    return random_rows("tiny", ARRAY_ROWS), np.arange(ARRAY_ROWS)


def gathered_batches(seed: int) -> Iterator[list[np.ndarray]]:
    """Shuffled batches of `tiny_arrays` for ever, with no Python call for each row."""
    rows, labels = tiny_arrays()
    rng, size = np.random.default_rng(seed), BATCH_SIZES["arrays"]
    while True:
        order = rng.permutation(ARRAY_ROWS)
        for start in range(0, ARRAY_ROWS, size):
            picks = order[start : start + size]
            yield [rows.take(picks, axis=0), labels.take(picks)]


def fixed_shard(shard: int) -> Iterator[Labelled]:
    pool = random_rows("small", POOL_ROWS)
    for index in range(shard * SHARD_ROWS, (shard + 1) * SHARD_ROWS):
        yield pool[index % POOL_ROWS], index


def token_shard(shard: int) -> Iterator[np.ndarray]:
    rng = np.random.default_rng(shard)
    shortest, longest = TOKEN_LENGTHS
    text = rng.integers(1, 50_000, SHARD_ROWS + longest, dtype=np.int32)
    for start, length in enumerate(rng.integers(shortest, longest + 1, SHARD_ROWS).tolist()):
        yield text[start : start + length]


def shard_reader(work: str) -> Callable[[int], Iterator[Any]]:
    return fixed_shard if work == "generators" else token_shard
