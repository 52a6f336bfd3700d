"""The `feedline export` command."""

from __future__ import annotations

import click


@click.command()
@click.argument("pipeline", metavar="FILE.py:NAME")
@click.argument("folder", type=click.Path(file_okay=False))
@click.option(
    "--format",
    type=click.Choice(["tfrecord", "webdataset", "parquet"], case_sensitive=False),
    default="tfrecord",
    show_default=True,
)
@click.option("--shards", type=click.IntRange(1), help="How many files to write. Default: one for each 128 MiB.")
@click.option("--workers", type=click.IntRange(0), help="Processes that make samples. Default: one for each core.")
@click.option("--overwrite", is_flag=True, help="Replace an earlier export in FOLDER. Other files stay.")
def export(pipeline: str, folder: str, format: str, shards: int | None, workers: int | None, overwrite: bool) -> None:
    """Write one epoch of a pipeline to FOLDER as shards."""
    from feedline import exporting
    from feedline.producer.loading import load_streams

    (stream,) = load_streams([pipeline]).values()
    paths = exporting.export(stream, folder, format, shards, workers, overwrite=overwrite)
    click.echo(f"Wrote {len(paths):,} shard{'s' * (len(paths) > 1)} to {folder!r}")
