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
    from feedline.consumer.loader import Loader as Loader
    from feedline.consumer.replay import Replay as Replay
    from feedline.consumer.subscribe import subscribe as subscribe
    from feedline.consumer.variable import Variable as Variable
    from feedline.embedded import load as load
    from feedline.exporting import export as export
    from feedline.on_ray import produce_on_ray as produce_on_ray
    from feedline.producer import image as image
    from feedline.producer.context import context as context
    from feedline.producer.formats.audio import read_audio as read_audio
    from feedline.producer.formats.csv import read_csv as read_csv
    from feedline.producer.formats.files import read_files as read_files
    from feedline.producer.formats.hdf5 import read_hdf5 as read_hdf5
    from feedline.producer.formats.image_list import image_list as image_list
    from feedline.producer.formats.images import image_folder as image_folder
    from feedline.producer.formats.jsonl import read_jsonl as read_jsonl
    from feedline.producer.formats.mat import read_mat as read_mat
    from feedline.producer.formats.numpy import read_numpy as read_numpy
    from feedline.producer.formats.parquet import read_parquet as read_parquet
    from feedline.producer.formats.records import read_idx as read_idx
    from feedline.producer.formats.records import read_records as read_records
    from feedline.producer.formats.text import read_text as read_text
    from feedline.producer.formats.tfrecord import read_tfrecord as read_tfrecord
    from feedline.producer.formats.webdataset import read_webdataset as read_webdataset
    from feedline.producer.pipeline import Pipeline as Pipeline
    from feedline.producer.sources import arrays as arrays
    from feedline.producer.sources import concat as concat
    from feedline.producer.sources import indexed as indexed
    from feedline.producer.sources import live as live
    from feedline.producer.sources import mix as mix
    from feedline.producer.sources import sharded as sharded
    from feedline.producer.sources import zip as zip
    from feedline.producer.writer import Writer as Writer
    from feedline.protocol.errors import DataLost as DataLost
    from feedline.protocol.errors import FeedlineError as FeedlineError
    from feedline.protocol.errors import Finished as Finished
    from feedline.protocol.errors import Mismatch as Mismatch
    from feedline.protocol.errors import RemoteError as RemoteError
    from feedline.protocol.errors import ShapeError as ShapeError
    from feedline.protocol.errors import Timeout as Timeout
    from feedline.protocol.errors import UsageError as UsageError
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
