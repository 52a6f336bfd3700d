"""Pipelines from "file.py:attr" names, or from the parent process's pickle. No other file unpickles."""

from __future__ import annotations

import importlib
import importlib.util
import io
import linecache
import marshal
import mmap
import os
import pickle
import re
import struct
import sys
import threading
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from feedline.producer.pipeline import Pipeline, checked_pipeline
from feedline.protocol.chunk import aligned
from feedline.protocol.errors import FeedlineError, UsageError
from feedline.protocol.memory import shared_file
from feedline.protocol.stream import checked_name
from feedline.protocol.tensors import from_torch, torch_converter
from feedline.protocol.values import kind_of

_COUNT = struct.Struct("<Q")
_LOCKS = {type(threading.Lock()): threading.Lock, type(threading.RLock()): threading.RLock}


def parse_target(target: str) -> tuple[str, str, str]:
    """The stream's name, the file or module, and the attribute."""
    match = re.fullmatch(r"(?:([^=]+)=)?(.+):(\w+(?:\.\w+)*)", target, re.DOTALL)
    if not match:
        raise UsageError(f"{target!r} doesn't name a pipeline. Write FILE.py:ATTRIBUTE, as in pipeline.py:train.")
    name, where = match[1], match[2]
    if name and os.path.isfile(f"{name}={where}"):  # The equals sign is part of the path.
        name, where = None, f"{name}={where}"
    return checked_name("a stream's name", name or match[3]), where, match[3]


def load_streams(targets: Sequence[str]) -> dict[str, Pipeline]:
    streams: dict[str, Pipeline] = {}
    for name, where, attribute in map(parse_target, targets):
        if name in streams:
            raise UsageError(f"two streams are named {name!r}. Rename one, as in other={where}:{attribute}.")
        value: Any = _module(where)
        offered = ", ".join(key for key, item in vars(value).items() if isinstance(item, Pipeline)) or "none"
        for part in attribute.split("."):
            if not hasattr(value, part):
                raise UsageError(f"{where} has no {attribute!r}. Its pipelines are: {offered}.")
            value = getattr(value, part)
        streams[name] = checked_pipeline(f"{where}:{attribute}", value)
    return streams


def _module(where: str) -> ModuleType:
    path = Path(where).resolve()
    is_file = where.lower().endswith(".py") or os.sep in where
    if is_file and not path.is_file():
        raise UsageError(f"there is no file {where}")
    folder = str(path.parent) if is_file else os.getcwd()
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        return _run_file(path) if is_file else importlib.import_module(where)
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and not is_file and f"{where}.".startswith(f"{error.name}."):
            raise UsageError(f"there is no module {where!r}. For a file, write {where}.py.") from None
        raise FeedlineError(f"{where} failed to load:\n{users_traceback(error)}") from None


def _run_file(path: Path) -> ModuleType:
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    loader.exec_module(module)
    return module


def users_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    ours = (str(Path(__file__).parents[1]) + os.sep, importlib.__file__, "<frozen importlib")
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(ours)]
    return "".join(report.format()).rstrip()


def pickled(pipeline: Pipeline) -> int:
    """Shared memory that holds the pipeline for child processes, which map its big arrays without copying them."""
    import cloudpickle

    cells: dict[str, list[str]] = {}  # The lines of code that is in no file, such as a notebook's, for tracebacks.

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, obj: Any) -> Any:
            if type(obj) is CodeType and obj.co_filename not in cells and not os.path.isfile(obj.co_filename):
                cells[obj.co_filename] = linecache.getlines(obj.co_filename)
            return _reduced(obj) or super().reducer_override(obj)

    body, buffers = io.BytesIO(), list[pickle.PickleBuffer]()
    try:
        Pickler(body, protocol=5, buffer_callback=buffers.append).dump(pipeline)
    except Exception as error:
        raise UsageError(
            f"the pipeline can't be sent to worker processes: {error}. Make that object on first use, inside the "
            "function that needs it, or pass workers=0."
        ) from error
    parts = [memoryview(pickle.dumps((sys.path, cells))), body.getbuffer(), *(buffer.raw() for buffer in buffers)]
    head = b"".join(map(_COUNT.pack, [len(parts), *map(len, parts)]))
    fd, offset = shared_file(sum(aligned(len(part)) for part in (head, *parts))), 0
    with mmap.mmap(fd, 0) as memory:
        for part in (memoryview(head), *parts):
            memory[offset : offset + len(part)] = part
            offset += aligned(len(part))
    return fd


def unpickled(fd: int) -> Pipeline:
    memory = memoryview(mmap.mmap(fd, 0, flags=mmap.MAP_PRIVATE))
    count = _COUNT.unpack_from(memory)[0]
    offset, parts = aligned(_COUNT.size * (count + 1)), []
    for size in struct.unpack_from(f"<{count}Q", memory, _COUNT.size):
        parts.append(memory[offset : offset + size])
        offset += aligned(size)
    sys.path[:], cells = pickle.loads(parts[0])
    linecache.cache.update({name: (0, None, lines, name) for name, lines in cells.items()})
    try:
        pipeline: Pipeline = pickle.loads(parts[1], buffers=parts[2:])
    except Exception as error:
        raise FeedlineError(f"a worker process couldn't load the pipeline:\n{users_traceback(error)}") from None
    return pipeline


def _reduced(obj: Any) -> Any:
    """Files are opened again by each worker, where a forking loader would share one offset among them."""
    if type(obj) is CodeType:  # cloudpickle would drop the file's name, which tracebacks need.
        return marshal.loads, (marshal.dumps(obj),)
    if type(obj) is np.lib.npyio.NpzFile and obj.zip and os.path.isfile(obj.zip.filename or ""):
        return np.load, (os.path.abspath(obj.zip.filename or ""), None, obj.allow_pickle)
    if type(obj) in _LOCKS:
        return _LOCKS[type(obj)], ()
    if isinstance(obj, io.BufferedReader | io.FileIO | io.TextIOWrapper) and not obj.closed and not obj.writable():
        name = getattr(obj, "name", None)
        if isinstance(name, str) and os.path.isfile(name):
            return _reopen, (os.path.abspath(name), obj.tell(), getattr(obj, "encoding", None))
    if isinstance(obj, np.ndarray) and (mapped := _mapped_file(obj)):
        return _remap, mapped
    if type(obj).__name__ == "Tensor" and kind_of(obj) == "tensor" and not (obj.requires_grad or obj.is_sparse):
        return (_as_tensor, (from_torch(obj),)) if obj.is_cpu and obj.nbytes >= 2**16 and not obj.is_quantized else None
    if type(obj).__module__.startswith("h5py.") and type(obj).__name__ in ("File", "Group", "Dataset"):
        return _reopen_hdf5, (os.path.abspath(obj.file.filename), None if obj == obj.file else obj.name)
    return None


def _reopen(path: str, position: int, encoding: str | None) -> Any:
    file = open(path, "r" if encoding else "rb", encoding=encoding)  # noqa: SIM115
    file.seek(position)
    return file


def _reopen_hdf5(path: str, name: str | None) -> Any:
    file = importlib.import_module("h5py").File(path, "r")
    return file[name] if name else file


def _as_tensor(array: Any) -> Any:
    return torch_converter()(array)


def _mapped_file(array: Any) -> tuple[Any, ...] | None:
    """How to map the array again, if it is a view of a file."""
    owner = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if (
        not isinstance(owner, np.memmap)
        or owner.mode == "c"
        or not os.path.isfile(owner.filename or "")
        or not array.size
    ):
        return None
    offset = owner.offset + array.ctypes.data - owner.ctypes.data
    return os.fspath(owner.filename or ""), array.shape, array.dtype, offset, array.strides


def _remap(path: str, shape: Any, dtype: Any, offset: int, strides: Any) -> Any:
    return np.ndarray(shape, dtype, np.memmap(path, mode="c").data, offset, strides)
