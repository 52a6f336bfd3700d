import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import feedline as fl

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_node_writer_pushes_an_epoch(broker, tmp_path):
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("Node.js isn't installed")
    folder = shutil.copytree(EXAMPLES / "node_writer", tmp_path / "writer")
    install = subprocess.run(["npm", "install", "--prefer-offline", "--no-audit"], cwd=folder, capture_output=True)
    if install.returncode:
        pytest.skip(f"npm can't install zeromq: {install.stderr[-300:]}")
    subprocess.run(["node", "writer.js", broker.address, "rows", "2500"], cwd=folder, check=True, timeout=60)
    loader = broker.subscribe("rows", batch_size=3000)
    (batch,) = loader
    np.testing.assert_array_equal(batch["id"], np.arange(2500), strict=True)
    np.testing.assert_array_equal(batch["obs"], np.arange(10_000, dtype=np.float32).reshape(-1, 4) / 4, strict=True)
    with pytest.raises(fl.Finished):
        list(loader)


@pytest.mark.soak
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("example", ["dqn_cartpole.py", "ppo_cartpole.py"])
def test_the_example_solves_cartpole(broker, example, seed):
    pytest.importorskip("gymnasium")
    pytest.importorskip("torch")
    subprocess.run([sys.executable, EXAMPLES / example, str(seed)], check=True)
