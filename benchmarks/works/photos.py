"""Photographs, decoded and cropped by the same Pillow code in every system."""

from benchmarks.plan import Call, Entry, Work
from benchmarks.systems import FEEDLINE, TORCH, dataloaders, feedlines

WORKS = [
    Work(
        "photos",
        "JPEG files decoded, randomly cropped and resized to 224×224 with Pillow, in batches of 64",
        (*feedlines("photos"), *dataloaders("indexed", "photos")),
        needs_photos=True,
    ),
    Work(
        "four-jobs",
        "four jobs on those photographs, summed",
        (
            Entry("Feedline, four subscribers", "feedline", Call(FEEDLINE, "jobs", ("photos", 4))),
            Entry("four DataLoaders, 1 worker each", "peer", Call(TORCH, "jobs", ("photos", 4))),
        ),
        needs_photos=True,
    ),
]
