"""What the workers' stack sampler costs: `python -m benchmarks.sampling [SECONDS]`.

A process on each core makes rows, in short turns with and without a sampler, so that the machine's drift cancels.
"""

from __future__ import annotations

import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import feedline as fl
from feedline.inspection import chunks_of
from feedline.producer.sampler import Sampler
from feedline.protocol.memory import usable_cores

TURN_S = 0.25


def step(row: int) -> int:
    return sum(range(row % 100))


def costs(seconds: float) -> list[float]:
    pipeline = fl.indexed(range(10**9)).map(step)
    chunks = chunks_of(pipeline)

    def rows_per_s(*, sampled: bool) -> float:
        sampler = Sampler({"it": pipeline.node}) if sampled else None
        if sampler:
            sampler.stream = "it"
        rows, began = 0, time.perf_counter()
        while (took_s := time.perf_counter() - began) < TURN_S:
            rows += next(chunks)
        if sampler:
            sampler.close()
        return rows / took_s

    rounds = ([rows_per_s(sampled=on) for on in (False, True, True, False)] for _ in range(int(seconds / 4 / TURN_S)))
    return [1 - (b + c) / (a + d) for a, b, c, d in rounds]


if __name__ == "__main__":
    with ProcessPoolExecutor(cores := usable_cores()) as pool:
        each = [cost for run in pool.map(costs, [float([*sys.argv, 60][1])] * cores) for cost in run]
    error = statistics.stdev(each) / len(each) ** 0.5
    print(f"The sampler costs {statistics.mean(each):.2%} ± {error:.2%} (standard error, {len(each)} rounds).")
