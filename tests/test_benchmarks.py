"""The benchmark's arithmetic and its handling of processes."""

import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

PROJECT = Path(__file__).parent.parent

STAND_IN = """
import subprocess, sys

def fixed(settings, rate):
    return rate

def broken(settings):
    raise ValueError("no data")

def leaves_a_daemon(settings, pid_file):
    daemon = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"], start_new_session=True)
    with open(pid_file, "w") as file:
        file.write(str(daemon.pid))
    return 1
"""

DRIVER = """
import sys
import benchmarks.works
from benchmarks.plan import Call, Entry, System, Work

here, absent = System("here", "stand_in"), System("absent", "stand_in", ("not_a_module",))
entries = (
    Entry("ours", "feedline", Call(here, "fixed", (600,))),
    Entry("slow", "peer", Call(here, "fixed", (100,))),
    Entry("fast", "peer", Call(here, "fixed", (200,))),
    Entry("limit", "reference", Call(here, "fixed", (1200,))),
    Entry("absent", "peer", Call(absent, "fixed", (900,))),
    Entry("broken", "peer", Call(here, "broken")),
    Entry("untidy", "peer", Call(here, "leaves_a_daemon", ("daemon.pid",))),
)
benchmarks.works.find_works = lambda: {"work": Work("work", "a title", entries)}
from benchmarks.__main__ import main
main(["--rounds", "1", "--json", "report.json"])
"""

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The benchmark runs on Linux.")


@pytest.fixture(autouse=True)
def in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(PROJECT))


def python(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True)


def test_report_has_ratios_skips_and_failures_and_no_process_is_left():
    Path("stand_in.py").write_text(STAND_IN)

    done = python("-c", DRIVER)

    assert done.returncode == 1, done.stderr
    assert "3.00× the best peer; 0.50× limit" in done.stdout
    assert "skipped: not_a_module isn't installed" in done.stdout
    assert "ValueError: no data" in done.stdout
    assert json.loads(Path("report.json").read_text())["works"][0]["best_peer"] == "fast"
    assert not psutil.pid_exists(int(Path("daemon.pid").read_text()))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["photos"], "Pass --photos"), (["--photos", "."], "holds no .jpg"), (["tiny", "--only", "rey"], "no 'rey'")],
)
def test_wrong_arguments_are_refused_before_anything_is_timed(arguments, message):
    done = python("-m", "benchmarks", *arguments)

    assert done.returncode == 2
    assert message in done.stderr


def test_a_line_ends_with_the_lowest_rate_over_the_peers():
    from benchmarks.markdown import line

    assert line("won", {"a": 3000, "b": 1500, "peer": 1000}, "peer") == "| won | 3,000 | 1,500 | 1,000 | 1.50 |"
    assert line("lost", {"a": 30, "b": 5, "peer": 10}, "peer") == "| lost | 30 | 5 | 10 | **0.50** |"
    assert line("alone", {"a": 30, "peer": None}, "peer") == "| alone | 30 |  |  |"


def test_both_sides_of_each_wide_case_give_batches_of_one_kind():
    torch = pytest.importorskip("torch")
    from benchmarks.wide.cases import cases

    def kind(batch):
        """Each field's axes, and the length of the first. Padding decides the others."""
        if isinstance(batch, dict):
            return {key: kind(field) for key, field in batch.items()}
        if hasattr(batch, "shape") or isinstance(batch, int):
            return (leaf := torch.as_tensor(batch)).dtype, leaf.ndim, leaf.shape[:1]
        return list(map(kind, batch)) if hasattr(batch[0], "shape") else len(batch)

    for name, make in cases(100_000).items():
        case = make()
        assert kind(next(iter(case.batched()))) == kind(next(iter(case.dataloader(0)))), name


def test_wide_prints_a_table_with_workers_and_one_without():
    pytest.importorskip("torch")
    ways = [f"--way={way}" for way in ("subscribe", "DataLoader", "plain", "DataLoader, 0 workers")]

    done = python("-m", "benchmarks.wide", "bucket", "--rows=10000", "--seconds=0.05", *ways)

    assert done.returncode == 0, done.stderr
    lines = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if line.startswith("| ")]
    assert [line[0] for line in lines] == ["With workers", "generator, bucket", "In this process", "generator, bucket"]
    assert all(float(cell.strip("*").replace(",", "")) >= 0 for line in lines[1::2] for cell in line[1:])


def test_online_times_a_call_of_each_kind_and_says_which_peer_is_missing(monkeypatch):
    monkeypatch.delenv("REVERB_PYTHON", raising=False)
    words = ["end_epoch after 32 pushes, small", "remove, small", "get, small"]

    done = python("-m", "benchmarks.online", *words, "--seconds=0.05", "--way=network", "--way=peer")

    assert done.returncode == 0, done.stderr
    lines = [line.split("|")[1:-1] for line in done.stdout.splitlines()[2:5]]
    assert [line[0].split(".")[0] for line in lines] == [" Writer", " Replay", " Variable"]
    assert all(float(line[1].replace(",", "")) > 0 for line in lines)
    assert "Some cells are empty because reverb isn't installed." in done.stdout
