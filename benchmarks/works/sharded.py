"""Shards that are Python generators, against DataLoader with an IterableDataset."""

from benchmarks.plan import Work
from benchmarks.systems import dataloaders, feedlines

TITLES = {
    "generators": "3×32×32 uint8 and a label from generators, in batches of 128",
    "padded": "16 to 512 int32 tokens from generators, padded in batches of 32",
    "bucketed": "those tokens, grouped by length and padded in batches of 32",
}

WORKS = [Work(name, title, (*feedlines(name), *dataloaders("sharded", name))) for name, title in TITLES.items()]
