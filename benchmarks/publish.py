"""Runs every benchmark of the performance page, and rewrites its tables and its chart."""

import re
import subprocess
import sys
from pathlib import Path

import click

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
WORKS = "large small tiny arrays hosts far-large far-tiny uneven photos four-jobs generators padded bucketed"
TABLES = {"epoch_start": [], "wide": [], "online": [], "scale": ["--seconds", "6", "--jobs", "4", "--jobs", "16"]}


@click.command()
@click.argument("photos", type=click.Path(exists=True, file_okay=False))
@click.option("--only", "parts", type=click.Choice(["peers", *TABLES]), multiple=True, help="All by default.")
def main(photos: str, parts: tuple[str, ...]) -> None:
    """PHOTOS is a folder of JPEG files. It takes about 35 minutes. REVERB_PYTHON names the Python that has Reverb."""
    for part in parts or ("peers", *TABLES):
        if part == "peers":
            options = ["--photos", photos, "--seconds", "2", "--page", str(PAGE)]
            subprocess.run([sys.executable, "-m", "benchmarks", *WORKS.split(), *options], check=True)
            continue
        table = subprocess.check_output([sys.executable, "-m", f"benchmarks.{part}", *TABLES[part]], encoding="utf-8")
        click.echo(table)
        before, start, _, end, after = re.split(f"(<!-- {part} -->\n|<!-- end of {part} -->)", PAGE.read_text("utf-8"))
        PAGE.write_text(before + start + table + end + after, "utf-8")


if __name__ == "__main__":
    main(prog_name="python -m benchmarks.publish")
