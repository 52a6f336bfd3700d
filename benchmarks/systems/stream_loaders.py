"""IterableDatasets that parse a table as they go and shuffle it through a buffer, for data too large for memory.

Each DataLoader worker reads its own part of the file, and has its share of the buffer.
"""

import json
import os
from collections.abc import Iterator
from itertools import chain, islice, repeat
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, get_worker_info

BLOCK_BYTES = 1 << 20


def _share(total: int) -> range:
    info = get_worker_info()
    worker, workers = (info.id, info.num_workers) if info else (0, 1)
    return range(total * worker // workers, total * (worker + 1) // workers)


def _whole_lines(path: str, *, header: bool = False) -> range:
    """The bytes of this worker's lines."""
    share = _share(os.path.getsize(path))
    with open(path, "rb") as file:
        start, stop = (file.seek(at) + len(file.readline()) if at or header else 0 for at in (share.start, share.stop))
    return range(start, stop)


def _runs_of_lines(path: str) -> Iterator[list[str]]:
    mine = _whole_lines(path)
    with open(path, "rb") as file:
        file.seek(mine.start)
        while (left := mine.stop - file.tell()) > 0:
            block = file.read(min(BLOCK_BYTES, left - 1)) + file.readline()
            yield block.decode().split("\n")[:-1]


def _record_batches(kind: str, path: str) -> Iterator[Any]:
    """From pyarrow's streaming readers, which keep their threads."""
    import pyarrow as pa
    from pyarrow import csv, parquet
    from pyarrow import json as arrow_json

    if kind == "parquet":
        file = parquet.ParquetFile(path, pre_buffer=False)  # Or it would keep all that it has read.
        return file.iter_batches(row_groups=_share(file.num_row_groups))
    mine = _whole_lines(path, header=kind == "csv")
    part = pa.OSFile(path).get_stream(mine.start, len(mine))
    if kind == "jsonl":
        return arrow_json.open_json(part)
    with open(path, encoding="utf-8") as text:
        return csv.open_csv(part, csv.ReadOptions(column_names=text.readline().strip().split(",")))


class _Stream(IterableDataset):
    def __init__(self, kind: str, path: str, buffer_rows: int, batch_size: int) -> None:
        self.kind, self.path, self.buffer_rows, self.batch_size = kind, path, buffer_rows, batch_size


class StreamByRow(_Stream):
    """Each row takes the place of one in the buffer, which leaves."""

    def __iter__(self) -> Iterator[Any]:
        if self.kind in ("text", "jsonl"):
            rows = chain.from_iterable(_runs_of_lines(self.path))
            rows = map(json.loads, rows) if self.kind == "jsonl" else rows
        else:
            rows = chain.from_iterable(batch.to_pylist() for batch in _record_batches(self.kind, self.path))
        rng, held = np.random.default_rng(), list(islice(rows, len(_share(self.buffer_rows))))
        slots = chain.from_iterable(rng.integers(len(held), size=4096).tolist() for _ in repeat(None))
        for row, slot in zip(rows, slots):
            yield held[slot]
            held[slot] = row
        yield from (held[slot] for slot in rng.permutation(len(held)).tolist())


class StreamByBatch(_Stream):
    """Fills the buffer with whole columns, and empties it in a random order, a batch at a time."""

    def __iter__(self) -> Iterator[dict[str, Any]]:
        rng, size = np.random.default_rng(), len(_share(self.buffer_rows))
        pieces: list[dict[str, Any]] = []
        rows = 0
        for piece in chain(self._pieces(), [None]):
            if piece is not None:
                pieces.append(piece)
                rows += len(next(iter(piece.values())))
            if rows >= size or (piece is None and rows):
                order = rng.permutation(rows)
                held = {name: np.concatenate([one[name] for one in pieces])[order] for name in pieces[0]}
                pieces, rows = [], 0
                for start in range(0, len(order), self.batch_size):
                    yield {name: column[start : start + self.batch_size] for name, column in held.items()}

    def _pieces(self) -> Iterator[dict[str, Any]]:
        if self.kind == "text":
            return ({"text": np.array(lines, object)} for lines in _runs_of_lines(self.path))
        return (
            {name: column.to_numpy(zero_copy_only=False) for name, column in zip(batch.schema.names, batch.columns)}
            for batch in _record_batches(self.kind, self.path)
        )
