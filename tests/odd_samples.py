"""Random samples with every kind of leaf and nesting, and a strict way to compare what comes back."""

import random
from collections import OrderedDict, namedtuple

import ml_dtypes
import numpy as np
import torch
from PIL import Image

import feedline as fl

Pair = namedtuple("Pair", "left right")

LEAVES = {
    "int": lambda n: n,
    "big int": lambda n: 2**53 + n,
    "huge int": lambda n: 2**70 + n,
    "float": lambda n: n + 0.5,
    "bool": lambda n: n % 2 == 0,
    "complex": lambda n: complex(n, 1),
    "none": lambda n: None,
    "str": lambda n: "é" * (n % 3),
    "bytes": lambda n: b"\0" * (n % 3),
    "float32": lambda n: np.float32(n),
    "uint8": lambda n: np.uint8(n),
    "0-d": lambda n: np.array(n, np.float32),
    "date": lambda n: np.datetime64(n, "s"),
    "vector": lambda n: np.full(3, n, np.uint16),
    "float vector": lambda n: np.full(3, n, np.float32),
    "large": lambda n: np.full((20, 20), n, np.float32),
    "empty": lambda n: np.zeros((0, 2), np.int8),
    "ragged": lambda n: np.arange(n % 4, dtype=np.int32),
    "ragged matrix": lambda n: np.full((n % 2 + 1, n % 3), n, np.float16),
    "big-endian": lambda n: np.arange(n, n + 3).astype(">i4"),
    "transposed": lambda n: np.arange(n, n + 6).reshape(2, 3).T[::-1],
    "bfloat16": lambda n: np.full(3, n, ml_dtypes.bfloat16),
    "tensor": lambda n: torch.full((3,), float(n)),
    "0-d tensor": lambda n: torch.tensor(n),
    "ragged tensor": lambda n: torch.arange(n % 3),
    "bfloat16 tensor": lambda n: torch.full((3,), n, dtype=torch.bfloat16),
    "image": lambda n: Image.new("RGB", (3, 2), (n, 1, 2)),
    "ints": lambda n: [n, 1, 2],
    "ragged ints": lambda n: [n] * (n % 3),
    "ragged floats": lambda n: [n + 0.5] * (n % 3),
    "ints and floats": lambda n: [n, 0.5, True],
    "nested ints": lambda n: [[n, 1], [2, 3]],
    "jagged ints": lambda n: [[n] * (n % 3), [1]],
    "scalars": lambda n: [np.float32(n)] * (n % 3),
    "words": lambda n: ["a"] * (n % 3),
    "word array": lambda n: np.array(["a", "b" * (n % 3)]),
    "vectors": lambda n: [np.full(2, n)] * (n % 2 + 1),
    "pairs": lambda n: [(n, "a"), (1, "b")],
}
NESTINGS = [
    tuple,
    list,
    lambda items: Pair(items[0], items[1:]),
    lambda items: {f"key{place}": item for place, item in enumerate(items)},
    lambda items: OrderedDict(enumerate(items)),
]


def random_rows(seed, count=24):
    rng = random.Random(seed)

    def column(depth):
        if depth and rng.random() < 0.7:
            nest, fields = rng.choice(NESTINGS), [column(depth - 1) for _ in range(rng.randint(1, 3))]
            rows = [nest(list(items)) for items in zip(*fields)]
            return [None if rng.random() < 0.2 else row for row in rows] if rng.random() < 0.15 else rows
        kinds = rng.choices(list(LEAVES), k=rng.choice([1, 1, 2])) + ["none"] * (rng.random() < 0.2)
        rows = []
        while len(rows) < count:  # In runs, so that some chunks and batches are of one kind and others aren't.
            make = LEAVES[rng.choice(kinds)]
            rows += [make(rng.randrange(100)) for _ in range(rng.choice([1, 4, 8]))]
        return rows[:count]

    return column(2)


def spelled(value):
    """Plain data that differs if any type, dtype, shape or value does."""
    if isinstance(value, torch.Tensor):
        return "tensor", str(value.dtype), tuple(value.shape), value.tolist()
    if isinstance(value, np.ndarray | np.generic):
        assert isinstance(value, np.generic) or (value.flags.writeable and value.flags.aligned)
        return type(value).__name__, str(value.dtype), value.shape, value.tolist()
    if isinstance(value, dict):
        return {key: spelled(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return type(value).__name__, getattr(value, "_fields", None), [spelled(item) for item in value]
    return type(value).__name__, value


def outcome(items):
    """All that an iteration gives, up to a refusal to stack."""
    results = []
    try:
        for item in items:
            results.append(spelled(item))
    except fl.ShapeError:
        results.append("refused")
    return results


def one_batch_at_a_time(rows, size, **options):
    """The outcome when no batch, or sample, shares a chunk or a block with another."""
    results = []
    for start in range(0, len(rows), size or 1):
        alone = fl.indexed(rows[start : start + (size or 1)])
        results += outcome(fl.load(alone.batch(size, pad=0) if size else alone, workers=0, **options))
        if results[-1] == "refused":
            break
    return results
