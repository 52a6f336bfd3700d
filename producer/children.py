"""Starting Feedline's own child processes, and making sure that none outlives its parent."""

from __future__ import annotations

import ctypes
import json
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

_PR_SET_PDEATHSIG = 1
# Each worker is one core's worth of work, and all must see sets in the same order.
_DEFAULTS = {"OMP_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1", "PYTHONHASHSEED": "0"}
# A data set that saw these would take a worker for one of the trainer's ranks.
_LAUNCHERS = re.compile(
    r"(LOCAL_|GROUP_|NODE_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|SLURM_(PROCID|LOCALID|NTASKS|STEP_NUM_TASKS)"
    r"|(TORCHELASTIC_|OMPI_COMM_WORLD_|PMI_|PMIX_|MPI_LOCAL).*"
)
# The folder that holds this very package comes last, in case the child wouldn't find one. The working folder is left
# out, since a user's file there could hide a module that Feedline imports.
_START = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv[1]]; "
    "import json, {0} as m; m.main(**json.loads(sys.argv[2]))"
)


def command(module: str, **arguments: Any) -> list[str]:
    """Runs `module.main(**arguments)`."""
    return [sys.executable, "-c", _START.format(module), str(Path(__file__).parents[2]), json.dumps(arguments)]


def spawn(module: str, fds: Iterable[int], **arguments: Any) -> subprocess.Popen[bytes]:
    """In a session of its own, so that Ctrl-C in a terminal reaches only the parent, which decides."""
    inherited = {name: value for name, value in os.environ.items() if not _LAUNCHERS.fullmatch(name)}
    return subprocess.Popen(
        command(module, **arguments),
        stdin=subprocess.DEVNULL,
        pass_fds=tuple(fds),
        env={**_DEFAULTS, **inherited},
        start_new_session=True,
    )


def die_with_parent(parent: int) -> None:
    """Even in the middle of a native call. The parent must have started this process from its main thread."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))
    if os.getppid() != parent:
        os._exit(1)


def how_it_ended(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    return f"was killed by {next((known.name for known in signal.Signals if known == -code), f'signal {-code}')}"
