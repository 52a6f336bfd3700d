"""Grain, prefetching in worker processes."""

from contextlib import closing

import grain
from absl import flags

from benchmarks import data
from benchmarks.plan import Settings
from benchmarks.timing import rate


def indexed(settings: Settings, size: str) -> float:
    flags.FLAGS.mark_as_parsed()  # Grain reads absl's flags, which only `absl.app.run` would parse.
    batches = grain.MapDataset.source(data.ReadyRows(size, length=10**10)).batch(data.BATCH_SIZES[size])
    # Reader threads only contend for the GIL when samples need no I/O.
    unthreaded = batches.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0))
    with closing(iter(unthreaded.mp_prefetch(grain.MultiprocessingOptions(num_workers=data.WORKERS)))) as stream:
        return rate(stream, settings)
