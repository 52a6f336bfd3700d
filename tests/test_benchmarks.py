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
