"""Shards of documents, packed into equal rows and bucketed by length, on two ranks.

python examples/token_shards.py    # Under torchrun, leave out rank= and world_size=.
"""

import numpy as np

import feedline as fl

CONTEXT = 128
RANKS = 2


def documents(shard):
    """Stands in for reading a file. Nobody knows ahead how many documents it holds."""
    rng = np.random.default_rng(shard)
    for _ in range(rng.integers(50, 200)):
        yield rng.integers(1, 50_000, size=rng.integers(5, 100), dtype=np.int32)


def pack(documents):
    held = np.empty(0, np.int32)
    for document in documents:
        held = np.concatenate([held, document])
        while len(held) >= CONTEXT:
            yield held[:CONTEXT]
            held = held[CONTEXT:]
    if len(held):
        yield held


shuffled = fl.sharded(documents, 12).shuffle(seed=0, buffer=500)
packed = shuffled.apply(pack).batch(8, pad=0)
bucketed = shuffled.bucket(len, [16, 32, 64], tokens=1024)

if __name__ == "__main__":
    # The number of buckets' batches isn't known ahead, so equal steps mean leaving out the last few.
    for name, pipeline, tail in (("packed", packed, "even"), ("bucketed", bucketed, "drop")):
        for rank in range(RANKS):
            with fl.load(pipeline, workers=1, rank=rank, world_size=RANKS, tail=tail) as loader:
                batches = list(loader)
            padding = sum((batch == 0).sum() for batch in batches) / sum(batch.size for batch in batches)
            print(f"{name}, rank {rank}: {len(batches)} steps, {padding:.0%} padding")
