"""Feedline feeds training jobs: exact epochs, shared among jobs, from any number of machines."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# Each name loads on first use, so that a broker never imports a file reader, nor a worker ZeroMQ.
_HOMES = {
    "consumer.loader": "Loader",
    "consumer.replay": "Replay",
    "consumer.subscribe": "subscribe",
    "consumer.variable": "Variable",
    "embedded": "load",
    "exporting": "export",
    "on_ray": "produce_on_ray",
    "producer.context": "context",
    "producer.formats.audio": "read_audio",
    "producer.formats.csv": "read_csv",
    "producer.formats.files": "read_files",
    "producer.formats.hdf5": "read_hdf5",
    "producer.formats.image_list": "image_list",
    "producer.formats.images": "image_folder",
    "producer.formats.jsonl": "read_jsonl",
    "producer.formats.mat": "read_mat",
    "producer.formats.numpy": "read_numpy",
    "producer.formats.parquet": "read_parquet",
    "producer.formats.records": "read_idx read_records",
    "producer.formats.text": "read_text",
    "producer.formats.tfrecord": "read_tfrecord",
    "producer.formats.webdataset": "read_webdataset",
    "producer.pipeline": "Pipeline",
    "producer.sources": "arrays concat indexed live mix sharded zip",
    "producer.writer": "Writer",
    "protocol.errors": "DataLost FeedlineError Finished Mismatch RemoteError ShapeError Timeout UsageError",
}
_MODULES = {name: f"feedline.{home}" for home, names in _HOMES.items() for name in names.split()}

if TYPE_CHECKING:
    from feedline.producer.context import context as context
else:
    __all__ = [*sorted(_MODULES), "image"]


def __getattr__(name: str) -> Any:
    if name == "image":
        return import_module("feedline.producer.image")
    if name not in _MODULES:
        raise AttributeError(f"module 'feedline' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return [*_MODULES, "image"]
