"""The loaders that benchmarks.readers times. Each imports its library late, so that memory counts only that one.

Sharded formats and plain "records" are read in order. The rest are shuffled: by tf.data, through a buffer.
With no `workers`, a pipeline is iterated and a DataLoader runs in this process. tf.data keeps its threads.
"""

import glob
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.data import WORKERS
from benchmarks.plan import Settings
from benchmarks.timing import rate

MEMORY_FILE = ".memory"
RECORD_BYTES = 1 + 3 * 32 * 32
SOUND_FRAMES = 4 * 16_000
FEATURES = {
    "tfrecord-photos": {"image": (bytes, ()), "label": (np.int64, ())},
    "tfrecord-features": {"dense": (np.float32, (13,)), "ids": (np.int64, (26,)), "label": (np.int64, ())},
}


def batch_size(case: str) -> int:
    return {"tfrecord-features": 1024, "records": 256, "records-shuffled": 256, "idx": 256}.get(case, 64)


def numbers(batch: Any) -> list[Any]:
    """What the trainer reads: each array, and the lengths of the strings."""
    leaves = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, tuple | list) else [batch]
    return [np.array(list(map(len, leaf))) if isinstance(leaf[0], bytes | str) else leaf for leaf in leaves]


def feedline_batches(pipeline: Any, workers: int) -> Iterator[Any]:
    import feedline as fl

    while not workers:
        yield from pipeline
    with fl.load(pipeline, workers=workers) as loader:
        yield from loader.steps()


def dataloader_batches(dataset: Any, workers: int, **options: Any) -> Iterator[Any]:
    from benchmarks.systems.torch_loader import DataLoader, epochs

    while not workers:
        yield from DataLoader(dataset, **options)
    yield from epochs(dataset, workers, persistent_workers=True, **options)


def memory_mib(root: psutil.Process) -> float:
    """What a family of processes holds, shared memory included. Mapped files are cache, and do not count."""
    total = 0
    with suppress(psutil.Error, OSError):
        for process in (root, *root.children(recursive=True)):
            for line in Path(f"/proc/{process.pid}/smaps_rollup").read_text().splitlines():
                total += int(line.split()[1]) if line.startswith(("Pss_Anon", "Pss_Shmem")) else 0
    return total / 1024


def timed(batches: Any, settings: Settings, folder: str) -> float:
    """The rate. The memory of all processes at the end goes to a file."""
    with closing(batches):
        result = rate(map(numbers, batches), settings)
        Path(folder, MEMORY_FILE).write_text(str(memory_mib(psutil.Process())))
    return result


def feedline(settings: Settings, case: str, folder: str, workers: int) -> float:
    import feedline as fl

    source = {
        "tfrecord": lambda: fl.read_tfrecord(folder, FEATURES[case]),
        "records": lambda: fl.read_records(folder, RECORD_BYTES),
        "idx": lambda: fl.read_idx(folder).shuffle(),
        "webdataset": lambda: fl.read_webdataset(folder, decode=case == "webdataset-arrays"),
        "files": lambda: fl.read_files(folder).shuffle(),
        "audio": lambda: fl.read_audio(folder).shuffle(),
    }[case.partition("-")[0]]()
    source = source.shuffle() if case == "records-shuffled" else source
    return timed(feedline_batches(source.batch(batch_size(case)), workers), settings, folder)


def tf_data(settings: Settings, case: str, folder: str, workers: int) -> float:
    import tensorflow as tf

    files, buffer = sorted(glob.glob(f"{folder}/*")), 1 << 20
    if case.startswith("records"):
        records = tf.data.FixedLengthRecordDataset(files, RECORD_BYTES, buffer_size=buffer)
    else:
        records = tf.data.TFRecordDataset(files, num_parallel_reads=WORKERS if case == "tfrecord-photos" else None)
    features = {
        name: tf.io.FixedLenFeature(shape, tf.string if kind is bytes else kind)
        for name, (kind, shape) in FEATURES.get(case, {}).items()
    }

    def parse(batch: Any) -> Any:
        return tf.io.parse_example(batch, features) if features else tf.io.decode_raw(batch, tf.uint8)

    records = records.repeat().shuffle(10_000) if case == "records-shuffled" else records.repeat()
    batches = records.batch(batch_size(case)).map(parse, num_parallel_calls=tf.data.AUTOTUNE)
    return timed((batch for batch in batches.prefetch(tf.data.AUTOTUNE).as_numpy_iterator()), settings, folder)


def webdataset(settings: Settings, case: str, folder: str, workers: int) -> float:
    import webdataset

    dataset = webdataset.WebDataset(sorted(glob.glob(f"{folder}/*")), shardshuffle=False)
    dataset = dataset.decode() if case == "webdataset-arrays" else dataset
    return timed(dataloader_batches(dataset, workers, batch_size=batch_size(case)), settings, folder)


class EachFile:
    def __init__(self, folder: str, read: Any) -> None:
        self.paths, self.read = sorted(glob.glob(f"{folder}/*")), read

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> Any:
        return self.read(self.paths[index])


def dataloader(settings: Settings, case: str, folder: str, workers: int) -> float:
    if case == "idx":  # Read whole into memory, as torchvision's MNIST does.
        dataset: Any = np.fromfile(f"{folder}/images-idx3-ubyte", np.uint8, offset=16).reshape(-1, 28, 28)
    elif case == "audio":
        import soundfile

        dataset = EachFile(folder, lambda path: soundfile.read(path, dtype="float32", always_2d=True))
    else:
        dataset = EachFile(folder, lambda path: (path, Path(path).read_bytes()))
    return timed(dataloader_batches(dataset, workers, batch_size=batch_size(case), shuffle=True), settings, folder)
