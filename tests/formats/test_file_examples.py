"""The examples on file formats run, and print what they should."""

import runpy
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("png_pairs_to_tfrecord", "images (2, 512, 512, 3), masks (2, 512, 512), aligned: True"),
        ("cifar10_binary", "float32 (128, 24, 24, 3), deviation 1.00"),
        ("wav_spectrograms", "(8, 100, 257); the first, from 500Hz, is loudest at 500 Hz"),
    ],
)
def test_example(name, line, capsys, monkeypatch):
    script = str(Path(__file__).parents[2] / "examples" / f"{name}.py")
    monkeypatch.setattr(sys, "argv", [script])
    runpy.run_path(script, run_name="__main__")
    assert line in capsys.readouterr().out
