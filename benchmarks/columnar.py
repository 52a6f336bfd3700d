"""Time each table reader beside PyTorch's DataLoader over the format's usual library: python -m benchmarks.columnar

Both sides shuffle, have equally many workers and give the same columns. The DataLoader is timed in two ways: with a
`__getitem__` for each row, as it is usually written, and tuned, with one vectorised read for each batch.
A stream shuffles through a buffer, and is also timed beside an IterableDataset that parses as it goes, in both ways.
The time of the first epoch is worked out from that to the first batch and the rate.
"""

import importlib
import json
import subprocess
import sys
import tempfile
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import click
import numpy as np
import psutil

from benchmarks.data import WORKERS
from benchmarks.plan import Settings
from benchmarks.systems.reader_loaders import dataloader_batches, feedline_batches, memory_mib
from benchmarks.timing import rate

BATCH_SIZE = 256
BLOCK_ROWS = 4096  # An input repeats one block of random rows.
CHUNK_ROWS = 16
BUFFER_ROWS = 100_000  # What a reader gives a shuffle when it chooses to stream.
STREAMABLE = ("parquet", "csv", "jsonl", "text")


def pictures() -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    return rng.integers(0, 64, (BLOCK_ROWS, 3, 32, 32), np.uint8), rng.integers(0, 10, BLOCK_ROWS)


def features(rows: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {f"x{column}": rng.normal(size=rows) for column in range(16)} | {"label": rng.integers(0, 10, rows)}


def sentences() -> list[str]:
    rng = np.random.default_rng(0)
    words = ["".join(map(chr, rng.integers(97, 123, rng.integers(2, 10)))) for _ in range(1000)]
    return [" ".join(words[at] for at in rng.integers(0, 1000, rng.integers(10, 60))) for _ in range(BLOCK_ROWS)]


def repeated_pictures(size: int) -> dict[str, np.ndarray]:
    images, labels = pictures()
    times = max(1, size // images.nbytes)
    return {"image": np.tile(images, (times, 1, 1, 1)), "label": np.tile(labels, times)}


def write_numpy(path: Path, size: int) -> None:
    with path.open("wb") as file:
        np.save(file, repeated_pictures(size)["image"])


def write_hdf5(path: Path, size: int) -> None:
    import h5py

    with h5py.File(path, "w") as file:
        file.update(repeated_pictures(size))


def write_hdf5_gzip(path: Path, size: int) -> None:
    import h5py

    images, labels = pictures()
    chunks = [zlib.compress(chunk.tobytes(), 4) for chunk in np.split(images, BLOCK_ROWS // CHUNK_ROWS)]
    times = max(1, size // sum(map(len, chunks)))
    with h5py.File(path, "w") as file:
        file["label"] = np.tile(labels, times)
        shape = (times * BLOCK_ROWS, *images.shape[1:])
        stored = file.create_dataset("image", shape, "u1", chunks=(CHUNK_ROWS, *shape[1:]), compression="gzip")
        for number, chunk in enumerate(chunks * times):
            stored.id.write_direct_chunk((number * CHUNK_ROWS, 0, 0, 0), chunk)


def write_mat(path: Path, size: int) -> None:
    import scipy.io

    images, labels = pictures()
    times = max(1, size // images.nbytes)
    by_column = np.tile(np.ascontiguousarray(images.T), times).T  # As MATLAB stores it.
    scipy.io.savemat(path, {"image": by_column, "label": np.tile(labels, times)[:, None]}, appendmat=False)


def write_parquet(path: Path, size: int) -> None:
    import pyarrow as pa
    import pyarrow.parquet as pq

    group = pa.table(features(1 << 16))
    with pq.ParquetWriter(path, group.schema, use_dictionary=["label"]) as writer:
        for _ in range(max(1, size // group.nbytes)):
            writer.write_table(group)


def write_lines(path: Path, size: int, lines: Iterable[str], header: str = "") -> None:
    block = "".join(f"{line}\n" for line in lines).encode()
    with path.open("wb") as file:
        file.writelines([header.encode(), *[block] * max(1, size // len(block))])


def write_csv(path: Path, size: int) -> None:
    table = features(BLOCK_ROWS)
    lines = (",".join(f"{value:.7g}" for value in row) for row in zip(*table.values()))
    write_lines(path, size, lines, ",".join(table) + "\n")


def write_jsonl(path: Path, size: int) -> None:
    rows = ({"text": text, "label": at % 10, "score": at / BLOCK_ROWS} for at, text in enumerate(sentences()))
    write_lines(path, size, map(json.dumps, rows))


def write_text(path: Path, size: int) -> None:
    write_lines(path, size, sentences())


WRITERS: dict[str, Callable[[Path, int], None]] = {
    "numpy": write_numpy,
    "hdf5": write_hdf5,
    "hdf5-gzip": write_hdf5_gzip,
    "mat": write_mat,
    "parquet": write_parquet,
    "csv": write_csv,
    "jsonl": write_jsonl,
    "text": write_text,
}


def usual_columns(kind: str, path: str) -> dict[str, Any]:
    """The file as its usual library gives it: mapped, opened, or read into memory."""
    if kind == "numpy":
        return {"image": np.load(path, mmap_mode="r")}
    if kind.startswith("hdf5"):
        import h5py

        return dict(h5py.File(path))
    if kind == "mat":
        import scipy.io

        variables = scipy.io.loadmat(path, appendmat=False)
        return {name: np.ascontiguousarray(variables[name]) for name in ("image", "label")}
    if kind == "text":
        return {"text": np.array(Path(path).read_text(encoding="utf-8").splitlines(), object)}
    from pyarrow import csv, parquet
    from pyarrow import json as arrow_json

    table = {"parquet": parquet.read_table, "csv": csv.read_csv, "jsonl": arrow_json.read_json}[kind](path)
    return {name: table[name].to_numpy() for name in table.column_names}


class ByRow:
    def __init__(self, columns: dict[str, Any]) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: column[index] for name, column in self.columns.items()}


class ByBatch(ByRow):
    def __getitems__(self, indices: list[int]) -> dict[str, Any]:
        rising = np.sort(indices)  # As h5py requires.
        return {name: np.asarray(column[rising]) for name, column in self.columns.items()}


def stack_numpy(rows: list[Any]) -> Any:
    if isinstance(rows[0], str):
        return rows
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    return {name: column if name == "text" else np.array(column) for name, column in columns.items()}


def timed(batches: Iterator[Any], began: float, settings: Settings) -> dict[str, float]:
    def numbers(batch: Any) -> list[Any]:
        """The trainer reads each number, and takes each string's length."""
        columns = batch.values() if isinstance(batch, dict) else [batch]
        return [np.fromiter(map(len, one), np.int64) if isinstance(one[0], str) else one for one in columns]

    next(batches)
    return {"start_s": time.perf_counter() - began, "rate": rate(map(numbers, batches), settings)}


def time_feedline(kind: str, path: str, settings: Settings, workers: int, **options: Any) -> dict[str, Any]:
    import feedline as fl

    began = time.perf_counter()
    source = getattr(fl, f"read_{kind.partition('-')[0]}")(path, **options)
    shuffled = source.shuffle(seed=0, buffer=BUFFER_ROWS if options else None)
    with closing(feedline_batches(shuffled.batch(BATCH_SIZE), workers)) as batches:
        return {"Feedline, streamed" if options else "Feedline": timed(batches, began, settings)}


def time_dataloader(kind: str, path: str, settings: Settings, workers: int) -> dict[str, Any]:
    importlib.import_module("torch")  # Not part of the time to the first batch.

    began = time.perf_counter()
    columns = usual_columns(kind, path)
    reading_s = time.perf_counter() - began
    results = {}
    for name, dataset, collate in (("by row", ByRow, stack_numpy), ("by batch", ByBatch, dict)):
        options = {"batch_size": BATCH_SIZE, "shuffle": True, "collate_fn": collate}
        with closing(dataloader_batches(dataset(columns), workers, **options)) as batches:
            results[f"DataLoader {name}"] = timed(batches, time.perf_counter() - reading_s, settings)
            results[f"DataLoader {name}"]["rows"] = len(dataset(columns))
    return results


def time_iterable(kind: str, path: str, settings: Settings, workers: int) -> dict[str, Any]:
    from benchmarks.systems.stream_loaders import StreamByBatch, StreamByRow

    results = {}
    for name, dataset, options in (
        ("by row", StreamByRow, {"batch_size": BATCH_SIZE, "collate_fn": stack_numpy}),
        ("by batch", StreamByBatch, {"batch_size": None, "collate_fn": dict}),
    ):
        began = time.perf_counter()
        with closing(dataloader_batches(dataset(kind, path, BUFFER_ROWS, BATCH_SIZE), workers, **options)) as batches:
            results[f"Iterable {name}"] = timed(batches, began, settings)
    return results


def measure(system: str, kind: str, path: Path, seconds: float, workers: int) -> dict[str, Any]:
    """Time one system in a fresh process, and watch its memory from here."""
    with path.open("rb") as file:  # Some machines drop cached pages that have been idle for seconds.
        while file.read(1 << 20):
            pass
    arguments = [kind, f"--seconds={seconds}", f"--workers={workers}", "--child", system, str(path)]
    command = [sys.executable, "-m", "benchmarks.columnar", *arguments]
    with psutil.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parent.parent) as child:
        peak = 0.0
        while child.poll() is None:
            peak = max(peak, memory_mib(child))
            time.sleep(0.4)
        if child.returncode:
            raise click.ClickException(f"{system} failed on {kind}")
        return {name: {**result, "peak_mib": peak} for name, result in json.load(child.stdout).items()}


@click.command(help=__doc__)
@click.argument("kinds", nargs=-1, type=click.Choice(list(WRITERS)))
@click.option("--megabytes", "-m", multiple=True, type=int, default=(50, 1000), show_default=True, help="Input sizes.")
@click.option("--seconds", default=1.5, show_default=True, help="Of timed reading.")
@click.option("--workers", default=WORKERS, show_default=True, help="0 for plain iteration.")
@click.option("--streamed", is_flag=True, help="Also time stream=True, where a reader has it.")
@click.option("--child", nargs=2, hidden=True)
def main(
    kinds: tuple[str, ...], megabytes: tuple[int, ...], seconds: float, workers: int, streamed: bool, child: Any
) -> None:
    if child:
        system, path = child
        time_it = {"dataloader": time_dataloader, "iterable": time_iterable}.get(system, time_feedline)
        options = {"stream": True} if system == "streamed" else {}
        print(json.dumps(time_it(kinds[0], path, Settings(seconds), workers, **options)))
        return
    titles = f"{'rows/s':>12}{'of DataLoader':>15}{'of Iterable':>13}{'first batch':>13}{'first epoch':>13}"
    print(f"{'input':20}{'loader':22}{titles}{'peak memory':>13}")
    for kind in kinds or WRITERS:
        for size in megabytes:
            with tempfile.TemporaryDirectory() as folder:
                path = Path(folder, "input")
                WRITERS[kind](path, size * 10**6)
                results = measure("dataloader", kind, path, seconds, workers)
                best = max(result["rate"] for result in results.values())
                rows = max(result["rows"] for result in results.values())
                results |= measure("feedline", kind, path, seconds, workers)
                best_stream = None
                if streamed and kind in STREAMABLE:
                    streams = measure("iterable", kind, path, seconds, workers)
                    best_stream = max(result["rate"] for result in streams.values())
                    results |= streams | measure("streamed", kind, path, seconds, workers)
                for name, result in results.items():
                    of_stream = f"{result['rate'] / best_stream:.2f}x" if best_stream else ""
                    print(
                        f"{f'{kind}, {path.stat().st_size / 1e6:.0f} MB':20}{name:22}{result['rate']:12,.0f}"
                        f"{result['rate'] / best:14.2f}x{of_stream:>13}{result['start_s']:11.1f} s"
                        f"{result['start_s'] + rows / result['rate']:11.1f} s{result['peak_mib']:9,.0f} MiB",
                        flush=True,
                    )


if __name__ == "__main__":
    main()
