"""Producers of one stream must have the same pipeline, wherever its files lie."""

import os
import sysconfig
from pathlib import Path

import pytest
from faults import take

PIPELINE = """
import os
from pathlib import Path

import feedline as fl
import helpers

HERE = Path(__file__).parent
PROJECT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
SCALE = 2


class Offsets:
    def __init__(self, root):
        self.root = root

    def __call__(self, row):
        return row + int((self.root / "offset.txt").read_text()) if os.path.isdir(PROJECT) else None


def read(path):
    yield from map(int, path.read_text().split())


def scale(row):
    return helpers.shift(row) * SCALE


shards = sorted(HERE.glob("*.shard"))
train = fl.sharded(read, shards).shuffle(seed=0).map(scale).map(Offsets(HERE)).batch(2)
"""
FILES = {
    "pipeline.py": PIPELINE,
    "helpers.py": "def shift(row):\n    return row + 1\n",
    "offset.txt": "100",
    "a.shard": "1 2 3",
    "b.shard": "4 5 6",
}
EDITS = {
    "a function": ("pipeline.py", "* SCALE", "+ SCALE", "map(scale)"),
    "a global": ("pipeline.py", "SCALE = 2", "SCALE = 3", "in SCALE"),
    "another module": ("helpers.py", "+ 1", "- 1", "in shift"),
    "a seed": ("pipeline.py", "seed=0", "seed=1", "seed 1"),
    "a step": ("pipeline.py", ".map(scale)", "", "in place of map(scale)"),
    "the batch": ("pipeline.py", "batch(2)", "batch(3)", "batch"),
    "a shard": ("b.shard", "6", "6 7", "sharded(read"),
}


def start_copy(cluster, folder, file="", old="", new=""):
    folder.mkdir(parents=True)
    for name, text in FILES.items():
        (folder / name).write_text(text.replace(old, new) if name == file else text)
    return cluster.produce(f"{folder}/pipeline.py:train", wait=False)


def test_a_copy_in_another_folder_is_admitted_and_takes_over(cluster, tmp_path):
    first = start_copy(cluster, tmp_path / "alice" / "project")
    loader = cluster.subscribe("train")
    before, state = take(loader, 1), loader.state_dict()
    expected = take(cluster.subscribe("train"), 30)
    copy = start_copy(cluster, tmp_path / "bob" / "checkout", "pipeline.py", "SCALE = 2", "\n# Tuned.\nSCALE = 2")
    copy.wait_for_log("joined the broker")
    first.stop()
    assert before + take(loader, 29) == expected
    resumed = cluster.subscribe("train")
    resumed.load_state_dict(state)
    assert take(resumed, 29) == expected[1:]


def test_a_producer_whose_pipeline_differs_exits_with_the_reason(cluster, tmp_path):
    first = start_copy(cluster, tmp_path / "first")
    first.wait_for_log("joined the broker")
    for what, (*edit, reason) in EDITS.items():
        newcomer = start_copy(cluster, tmp_path / what, *edit)
        with pytest.raises(AssertionError, match="ended without"):
            newcomer.wait_for_log("joined the broker")
        assert newcomer.wait() == 1, what
        assert reason in newcomer.log.partition("another pipeline")[2], what
    assert [producer["name"].split("/")[-1] for producer in cluster.status()["producers"]] == [str(first.pid)]


def test_a_pipeline_in_an_installed_package_is_compared_too(cluster, tmp_path):
    def install(name, factor):
        base = tmp_path / name
        site = Path(sysconfig.get_path("purelib", "posix_user", {"userbase": str(base)}))
        (site / "lab").mkdir(parents=True)
        (site / "lab" / "steps.py").write_text(f"def scale(row):\n    return row * {factor}\n")
        (site / "lab" / "data.py").write_text(
            "import feedline as fl\nfrom lab.steps import scale\ntrain = fl.indexed(range(9)).map(scale)\n"
        )
        env = {"PYTHONUSERBASE": str(base), "PYTHONPATH": f"{site}:{os.environ.get('PYTHONPATH', '')}"}
        return cluster.run("produce", "lab.data:train", "--broker", cluster.address, "--workers", 1, env=env)

    install("first", 2).wait_for_log("joined the broker")
    same, other = install("same", 2), install("other", 3)
    same.wait_for_log("joined the broker")
    other.wait_for_log(r"map\(scale\) differs, in the installed package")


def test_a_name_is_free_once_its_producers_are_dead(cluster, tmp_path):
    first = start_copy(cluster, tmp_path / "first")
    before = take(cluster.subscribe("train"), 3)
    first.kill()
    start_copy(cluster, tmp_path / "edited", *EDITS["a global"][:3]).wait_for_log("joined the broker")
    after = take(cluster.subscribe("train"), 3)
    assert after == [[(row - 100) // 2 * 3 + 100 for row in batch] for batch in before]
