"""Ray Data on a private local cluster, with a pool of actors."""

import os
from contextlib import closing

import numpy as np

from benchmarks import data
from benchmarks.plan import Settings
from benchmarks.timing import rate, read_for

# Ray reads these as it is imported. The second keeps its node on 127.0.0.1, on Linux too.
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

import ray

BLOCKS = 2000
BLOCK_ROWS = {"large": 512, "small": 16_384, "tiny": 65_536}  # Large blocks spread Ray's cost for each task.
RAMP_S = {"large": 7, "small": 3, "tiny": 1}  # Ray starts slowly: on large rows, at a seventh of its pace.


class MakeBlock:
    def __init__(self, size: str) -> None:
        self.dataset = data.ReadyRows(size)

    def __call__(self, block: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        indices = block["id"]
        return {"row": np.stack([self.dataset[index][0] for index in indices.tolist()]), "label": indices}


def indexed(settings: Settings, size: str) -> float:
    if not ray.is_initialized():
        ray.init(
            address="local",
            _node_ip_address="127.0.0.1",
            num_cpus=2 * data.WORKERS,  # The actors would otherwise leave no slot for the tasks that feed them.
            object_store_memory=4 * 2**30,
            include_dashboard=False,
            log_to_driver=False,
        )
        ray.data.DataContext.get_current().enable_progress_bars = False
    rows = BLOCK_ROWS[size]
    dataset = ray.data.range(rows * BLOCKS, override_num_blocks=BLOCKS).map_batches(
        MakeBlock, fn_constructor_args=(size,), batch_size=rows, compute=ray.data.ActorPoolStrategy(size=data.WORKERS)
    )
    with closing(iter(dataset.iter_batches(batch_size=data.BATCH_SIZES[size], prefetch_batches=2))) as batches:
        pairs = ((batch["row"], batch["label"]) for batch in batches)
        next(pairs)
        read_for(pairs, RAMP_S[size])
        return rate(pairs, settings.longer(2))  # Whole blocks arrive at once, so a steady figure takes longer.
