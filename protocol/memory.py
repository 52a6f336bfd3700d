"""Anonymous shared memory, and what this process may use of the machine."""

from __future__ import annotations

import ctypes
import fcntl
import math
import os
import resource
import struct
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

STAMP = struct.Struct("<Q")
_CLOEXEC_AND_SEALABLE, _ADD_SEALS, _NO_SHRINKING = 3, 1033, 2  # Some builds of Python lack these names.


def shared_file(size: int, *, sealed: bool = True) -> int:
    """A descriptor of memory that has no name to clean up, and isn't limited by /dev/shm."""
    if sys.platform == "linux":
        fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"feedline", _CLOEXEC_AND_SEALABLE)
        if fd < 0:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        os.ftruncate(fd, size)
        if sealed:  # Reading a mapping whose file shrank is a bus error.
            fcntl.fcntl(fd, _ADD_SEALS, _NO_SHRINKING)
        return fd
    else:
        with tempfile.TemporaryFile() as file:
            file.truncate(size)
            return os.dup(file.fileno())


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """This process's group and those above it, in both versions of cgroups."""
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                for part in (Path(group), *Path(group).parents):
                    yield Path("/sys/fs/cgroup", controllers, *part.parts[1:])


def memory_limit() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for folder in _cgroup_folders("memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((folder / name).read_text()))
    return min(limits)


def usable_cores() -> int:
    limits = [len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1]
    for folder in _cgroup_folders("cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                limits += [math.ceil(quota / period)] * (quota > 0)
    return min(limits)


def allow_many_descriptors() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65536 if hard == resource.RLIM_INFINITY else min(hard, 65536)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
