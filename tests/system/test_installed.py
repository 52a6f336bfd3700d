"""Feedline as users install it, run from outside the checkout; and the demo."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
USE = """
    import os, re, subprocess, sys
    import feedline as fl

    installed = os.environ["PYTHONPATH"]
    with open("pipeline.py", "w") as file:
        file.write("import feedline as fl; train = fl.indexed(range(6)).map(lambda _: fl.__file__).batch(4)")
    from pipeline import train

    command = [f"{installed}/bin/feedline", "serve", "pipeline.py:train", "--bind=127.0.0.1:0", "--workers=1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            broker = next(match[1] for line in daemon.stderr if (match := re.search(r"listening on (.+)", line)))
            for loader in (fl.load(train, workers=1), fl.subscribe("train", broker=broker, timeout=60)):
                assert sum(loader, []) == [f"{installed}/feedline/__init__.py"] * 6
        finally:
            daemon.terminate()
    assert daemon.returncode == 0
"""


def run(*command, **options):
    subprocess.run(list(map(str, command)), check=True, **options)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_load_and_the_daemons(processes, tmp_path, source):
    if source == "wheel":  # By way of the sdist.
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT, cwd=tmp_path)
        (package,) = tmp_path.glob("*.whl")
    elif shutil.which("git") and (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this isn't a git checkout")
    target = tmp_path / "installed"
    offline = "--no-deps", "--no-index", "--no-build-isolation"
    run(sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *offline, "--target", target, package)
    assert {path.name for path in target.iterdir() if path.suffix != ".dist-info"} == {"bin", "feedline"}
    assert processes.python(USE, env={"PYTHONPATH": str(target)}).wait() == 0


def test_the_demo_trains_two_models():
    output = subprocess.check_output([sys.executable, ROOT / "examples" / "demo.py", "3"], text=True)
    accuracies = list(map(float, re.findall(r"model reached ([\d.]+)%", output)))
    assert len(accuracies) == 2 and min(accuracies) > 80
