import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
OUTPUTS = {
    "token_shards": r"packed, rank 0: (\d+) steps, \d% .*\n.*1: \1 .*\n.*0: (\d+) steps.*\n.*1: \2 steps.*\n",
    "curriculum": r"epoch 0: up to 2 terms\nepoch 1: up to 4 terms\nepoch 2: up to 8 terms\n",
    "train_and_validate": r"(step \d+.* on 100 rows\n){3}step 80, epoch 2: error 0\.00\d\d on 100 rows\n",
    "from_dataloader": r"2000 rows, 0\.5 of them with the rare label\n",
}


@pytest.mark.parametrize("example", OUTPUTS)
def test_the_example_runs(example):
    done = subprocess.run([sys.executable, EXAMPLES / f"{example}.py"], capture_output=True, text=True)
    assert done.returncode == 0 and re.fullmatch(OUTPUTS[example], done.stdout), done.stdout + done.stderr
