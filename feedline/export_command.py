"""The `feedline export` command."""

from __future__ import annotations

import click

from feedline.protocol.text import counted


@click.command()
@click.argument("target", metavar="FILE.py:ATTRIBUTE")
@click.argument("folder", type=click.Path(file_okay=False))
@click.option(
    "--format",
    type=click.Choice(["tfrecord", "webdataset", "parquet"], case_sensitive=False),
    default="tfrecord",
)
@click.option("--shards", type=click.IntRange(1), help="How many files to write. [default: one for each 128 MiB]")
@click.option("--workers", type=click.IntRange(0), help="Processes that make samples. [default: the cores]")
@click.option("--overwrite", is_flag=True, help="Replace an earlier export in FOLDER. Other files stay.")
def export(target: str, folder: str, format: str, shards: int | None, workers: int | None, overwrite: bool) -> None:
    """Write one epoch of a pipeline to FOLDER as shards."""
    from feedline import exporting
    from feedline.producer.loading import load_streams

    (pipeline,) = load_streams([target]).values()
    paths = exporting.export(pipeline, folder, format, shards, workers, overwrite=overwrite)
    click.echo(f"Wrote {counted(len(paths), 'shard')} to {folder!r}.")
