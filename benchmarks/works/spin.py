"""A trainer that holds the GIL, which slows any loader's background thread."""

from dataclasses import replace

from benchmarks.plan import Call, Entry, Work
from benchmarks.systems import FEEDLINE, TENSORPACK, TORCH

OURS, DATALOADER, SENDERS = (replace(s, module="benchmarks.systems.spinning") for s in (FEEDLINE, TORCH, TENSORPACK))

WORKS = [
    Work(
        "spin",
        "large samples beside a trainer that spins in Python for 4 ms a step",
        (
            Entry("Feedline, load", "feedline", Call(OURS, "load")),
            Entry("Feedline, subscribe", "feedline", Call(OURS, "subscribe")),
            Entry("DataLoader, torch collate", "peer", Call(DATALOADER, "dataloader", ("torch",))),
            Entry("DataLoader, NumPy collate", "peer", Call(DATALOADER, "dataloader", ("numpy",))),
            Entry("tensorpack, 1 sender", "peer", Call(SENDERS, "tensorpack", (1,))),
            Entry("tensorpack, 2 senders", "peer", Call(SENDERS, "tensorpack", (2,))),
            Entry("the batch in hand", "reference", Call(OURS, "in_hand")),
        ),
        unit="% of full speed",
    )
]
