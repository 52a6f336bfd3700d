"""Spoiled input gives only FeedlineErrors, quickly and in little memory."""

import json
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("target", "seeds"),
    [
        ("messages", 600),
        ("chunks", 5000),
        ("fetches", 2000),
        ("states", 4000),
        pytest.param("messages", 10_000, marks=pytest.mark.soak),
        pytest.param("chunks", 40_000, marks=pytest.mark.soak),
        pytest.param("states", 40_000, marks=pytest.mark.soak),
    ],
)
def test_spoiled_input_is_refused_or_harmless(target, seeds):
    command = [sys.executable, "-m", "tests.sim.fuzz", target, "0", str(seeds)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
    outcomes = json.loads(result.stdout)
    assert min(outcomes["accepted"], outcomes["refused"]) > seeds / 10
