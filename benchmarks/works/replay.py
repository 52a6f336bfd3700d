"""A prioritised replay table in a server process, against Reverb. REVERB_PYTHON names the Python that has that."""

import os
import sys

from benchmarks.plan import Call, Entry, System, Work

FEEDLINE = System("feedline", "benchmarks.systems.feedline_replay", ("feedline",))
# It needs an old NumPy and TensorFlow, so it has an environment of its own.
PYTHON = os.environ.get("REVERB_PYTHON", sys.executable)
REVERB = System("reverb", "benchmarks.systems.reverb_replay", ("reverb",), True, opens_ports=True, python=PYTHON)
STEPS = {"floats": "4 floats", "frames": "4×84×84 uint8"}
TITLES = {
    "insert": "pushed one at a time into a full table",
    "sample": "sampled 256 at a time, with their priorities then updated",
}


def entries(function: str, step: str) -> tuple[Entry, ...]:
    return (
        Entry("Feedline, durable=False", "feedline", Call(FEEDLINE, function, (step, "memory"))),
        Entry("Feedline, durable", "feedline", Call(FEEDLINE, function, (step, "durable"))),
        Entry("Feedline, durable=False, sealed TCP", "feedline", Call(FEEDLINE, function, (step, "network"))),
        Entry("Reverb", "peer", Call(REVERB, function, (step,))),
    )


WORKS = [
    Work(f"{function}-{step}", f"steps of {what}, an action, a reward and a flag, {title}", entries(function, step))
    for step, what in STEPS.items()
    for function, title in TITLES.items()
]
WORKS += [
    Work(
        "fill-frames",
        f"steps of {STEPS['frames']}, an action, a reward and a flag, pushed one at a time into an empty table",
        (
            Entry("Feedline, durable=False", "feedline", Call(FEEDLINE, "fill", ("frames", "new"))),
            Entry("Feedline, on pages just freed", "reference", Call(FEEDLINE, "fill", ("frames", "recycled"))),
            Entry("np.ones of as many bytes", "reference", Call(FEEDLINE, "touch", ("frames",))),
            Entry("Reverb", "peer", Call(REVERB, "fill", ("frames",))),
        ),
    )
]
