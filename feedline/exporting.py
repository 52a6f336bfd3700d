"""fl.export: run a pipeline on workers, and write its samples as shards."""

from __future__ import annotations

import os
from collections.abc import Generator
from contextlib import closing
from dataclasses import replace
from typing import Any

from feedline.embedded import load
from feedline.producer.formats.export import FORMATS, MAX_SHARDS, claimed, write_shards
from feedline.producer.formats.paths import is_url
from feedline.producer.live import is_endless
from feedline.producer.pipeline import Pipeline, checked_pipeline
from feedline.protocol.errors import UsageError, whole_number


def export(
    pipeline: Pipeline,
    folder: str | os.PathLike[str],
    format: str = "tfrecord",
    shards: int | None = None,
    workers: int | None = None,
    *,
    overwrite: bool = False,
) -> list[str]:
    """Write the samples of epoch 0 to `folder`, as "tfrecord", "webdataset" or "parquet". Return the shards' paths.

    `workers` processes make and encode the samples. Without `shards`, each shard takes about 128 MiB. The shards appear
    only once all are whole. A folder that isn't empty is refused. With `overwrite`, an earlier export is replaced.
    """
    checked_pipeline("export's first argument", pipeline)
    if pipeline.whole:
        raise UsageError("export writes samples, and this pipeline makes whole batches. End it before batch or bucket.")
    if is_endless(pipeline.node) and pipeline.order.length is None:
        raise UsageError("fl.live never ends, so its export would fill the disk. End the pipeline with .take(n).")
    if not isinstance(format, str) or format.lower() not in FORMATS:
        raise UsageError(f"format must be one of {', '.join(FORMATS)}, not {format!r}")
    shards = None if shards is None else whole_number("shards", shards, 1, MAX_SHARDS)
    if is_url(os.fspath(folder)):
        raise UsageError(f"export writes to a local folder, not to {folder!r}. Upload the shards afterwards.")
    folder, chosen = os.path.abspath(os.path.expanduser(folder)), FORMATS[format.lower()]
    encoded = replace(pipeline, batch_size=None, pad=None).map(chosen.encode)
    total = encoded.order.length
    with (
        claimed(folder, overwrite),
        load(encoded, workers=workers, rank=0, world_size=1, to="numpy") as loader,
        closing(_with_progress(loader, total)) as rows,
    ):
        return write_shards(rows, folder, chosen, shards, total)


def _with_progress(rows: Any, total: int | None) -> Generator[Any, None, None]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    console = Console(stderr=True)
    shown = console.is_terminal or console.is_jupyter
    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console, disable=not shown) as bar:
        yield from bar.track(iter(rows), total, description="Exporting")
