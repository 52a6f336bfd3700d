"""Workers and links that are far from ideal."""

from benchmarks.plan import Call, Entry, Work
from benchmarks.systems import FEEDLINE, TENSORPACK, TORCH


def far(size: str) -> Work:
    entries = (
        Entry("Feedline, encrypted", "feedline", Call(FEEDLINE, "far", (size,))),
        Entry("tensorpack, 1 sender", "peer", Call(TENSORPACK, "far", (size, 1))),
        Entry("tensorpack, 2 senders", "peer", Call(TENSORPACK, "far", (size, 2))),
    )
    return Work(f"far-{size}", f"{size} samples over a link with 20 ms of delay each way", entries)


WORKS = [
    Work(
        "uneven",
        "small samples that take one worker 1 ms and the other 10 ms, in batches of 16",
        (
            Entry("Feedline, load", "feedline", Call(FEEDLINE, "load", ("uneven",))),
            Entry("DataLoader, NumPy collate", "peer", Call(TORCH, "indexed", ("uneven", "numpy"))),
        ),
    ),
    far("large"),
    far("tiny"),
]
