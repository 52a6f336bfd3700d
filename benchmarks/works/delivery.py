"""Samples that cost nothing to make, so that only their delivery is timed."""

from benchmarks.plan import Call, Entry, Work
from benchmarks.systems import FEEDLINE, GRAIN, PROBE, RAY, TENSORPACK, TFDATA, TORCH, dataloaders, feedlines


def over_the_network(size: str) -> tuple[Entry, ...]:
    return (
        Entry("tensorpack, 1 sender", "peer", Call(TENSORPACK, "indexed", (size, 1))),
        Entry("tensorpack, 2 senders", "peer", Call(TENSORPACK, "indexed", (size, 2))),
        Entry("tf.data service, vectorised", "peer", Call(TFDATA, "vectorised", (size,))),
    )


def peers(size: str) -> tuple[Entry, ...]:
    return (
        *dataloaders("indexed", size),
        Entry("Grain", "peer", Call(GRAIN, "indexed", (size,))),
        Entry("Ray Data", "peer", Call(RAY, "indexed", (size,))),
        *over_the_network(size),
    )


WORKS = [
    Work(
        "large",
        "3×224×224 uint8 and a label, in batches of 64",
        (
            *feedlines("large"),
            *peers("large"),
            Entry("bare shared memory", "reference", Call(PROBE, "ring", ("large",))),
        ),
    ),
    Work("small", "3×32×32 uint8 and a label, in batches of 128", (*feedlines("small"), *peers("small"))),
    Work(
        "tiny",
        "16 float32 and a label, a Python call for each row, in batches of 256",
        (*feedlines("tiny"), *peers("tiny")),
    ),
    Work(
        "arrays",
        "tiny rows from arrays in memory; the peers run as in tiny",
        (
            *feedlines("arrays"),
            *peers("tiny"),
            # These hand over batches that the user's own code has shuffled and gathered.
            Entry("DataLoader, batches gathered by hand", "reference", Call(TORCH, "gathered")),
            Entry("tensorpack, batches gathered by hand", "reference", Call(TENSORPACK, "gathered")),
        ),
    ),
    Work(
        "hosts",
        "large samples over loopback TCP, as between hosts; only Feedline encrypts",
        (Entry("Feedline, encrypted", "feedline", Call(FEEDLINE, "sealed", ("large",))), *over_the_network("large")),
    ),
]
