"""Keras on each of its backends."""

import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest


@pytest.mark.parametrize("backend", ["jax", "tensorflow", "torch"])
def test_keras_on(backend, tmp_path):
    if not (find_spec("keras") and find_spec(backend)):
        pytest.skip(f"Keras or {backend} isn't installed")
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", Path(__file__).with_name("keras_checks.py")]
    environment = {**os.environ, "KERAS_BACKEND": backend, "KERAS_HOME": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-8000:]
