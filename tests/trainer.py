"""A trainer to kill and freeze. It journals each batch with its state, and resumes from its journal's last line.

python trainer.py JOURNAL SECONDS_PER_STEP OPTIONS_FOR_SUBSCRIBE_AS_JSON
"""

import json
import sys
import time
from pathlib import Path

import feedline as fl


def read_journal(path):
    """The steps written whole."""
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def train(journal, step_s, options):
    with fl.subscribe(**options) as loader, journal.open("r+b", buffering=0) as file:
        if steps := read_journal(journal):
            loader.load_state_dict(steps[-1]["state"])
        file.truncate(file.seek(journal.read_bytes().rfind(b"\n") + 1))
        for batch in loader.steps():
            file.write(json.dumps({"batch": batch.tolist(), "state": loader.state_dict()}).encode() + b"\n")
            time.sleep(step_s)


if __name__ == "__main__":
    train(Path(sys.argv[1]), float(sys.argv[2]), json.loads(sys.argv[3]))
