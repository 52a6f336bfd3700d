"""Finding a process's rank and job, from torch.distributed or its launcher."""

from __future__ import annotations

import os
import re
import sys
from dataclasses import dataclass

from feedline.protocol.address import is_loopback
from feedline.protocol.errors import UsageError

# A batch script has SLURM_NTASKS too, but only what srun starts has the step's count.
_LAUNCHERS = (
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_LOCAL_SIZES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
_JOB_NAMES = ("TORCHELASTIC_RUN_ID", "MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    size: int = 1
    detected: bool = False
    on_this_host: int = 1  # How many of the detected ranks are known to run here.


def launched_ranks() -> tuple[int, int] | None:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    for names in _LAUNCHERS:
        values = [os.environ.get(name, "").strip() for name in names]
        if all(values):
            if not all(map(str.isdecimal, values)):
                raise UsageError(f"{' and '.join(names)} must be whole numbers, not {values}")
            return int(values[0]), int(values[1])
    return None


def ranks_expected() -> bool:
    """Lightning's launcher tells its children their number long before their rank."""
    return (launched_ranks() or (0, 1))[1] > 1 or os.environ.get("WORLD_SIZE", "1").strip() not in ("", "1")


def check_rank(rank: int, size: int) -> None:
    if rank >= size:
        raise UsageError(f"rank must be below world_size, but it is {rank} of {size}")


def find_ranks(rank: int | None, size: int | None) -> Ranks:
    if size == 1 and rank is None:
        rank = 0
    detected = rank is None and size is None
    if rank is None or size is None:
        found = launched_ranks()
        if found is None and (size is not None or rank):
            missing = "rank" if rank is None else "world_size"
            raise UsageError(f"pass {missing}= as well: neither torch.distributed nor a launcher gives one")
        found = found or (0, 1)
        rank, size = found[0] if rank is None else rank, found[1] if size is None else size
    check_rank(rank, size)
    return Ranks(rank, size, True, min(size, _on_this_host(size))) if detected and size > 1 else Ranks(rank, size)


def _on_this_host(size: int) -> int:
    for name in _LOCAL_SIZES:
        if (value := os.environ.get(name, "").strip()).isdecimal():
            return max(1, int(value))
    master, node = os.environ.get("MASTER_ADDR", ""), os.environ.get("SLURM_NODEID", "")
    if master == "localhost" or is_loopback(master):
        return size
    # Slurm writes "2(x3),1" for 2, 2, 2 and 1. One task for a node is a launcher that starts the ranks itself.
    runs = re.findall(r"(\d+)(?:\(x(\d{1,6})\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    tasks = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    return max(1, tasks[int(node)]) if node.isdecimal() and int(node) < len(tasks) else 1


def launched_job(default: str = "launched") -> str:
    """A name that the ranks of one launch share."""
    parts = [value for name in _JOB_NAMES if (value := os.environ.get(name, "none")) != "none"]
    return ":".join(parts)[-150:] or default
