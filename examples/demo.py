"""Two models train at once on one stream of handwritten digits, served by a real broker and two producers.

Run it with `make demo`. The producers load `train` and `test` from this file. The data is scikit-learn's copy of the
UCI Optical Recognition of Handwritten Digits test set (E. Alpaydin and C. Kaynak).
"""

import json
import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from scipy import ndimage
from sklearn.datasets import load_digits
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_limits

import feedline as fl

FEEDLINE = [sys.executable, "-m", "feedline"]
JOBS = {"narrow": {"hidden": (48,), "batch_size": 32}, "deep": {"hidden": (128, 64), "batch_size": 64}}


def jitter(image):
    """A small random turn and shift, new in every epoch and the same in every run."""
    rng = fl.context().rng
    angle, shift, centre = rng.uniform(-0.15, 0.15), rng.uniform(-0.4, 0.4, 2), np.full(2, 3.5)
    turn = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]])
    return ndimage.affine_transform(image, turn, centre - turn @ centre + shift, order=1, mode="nearest")


digits = load_digits()
train, test = fl.arrays((digits.images.astype(np.float32) / 16, digits.target)).split(0.8, 0.2)
train = train.shuffle(seed=0).map(jitter, field=0)


def train_a_model(job, hidden, batch_size, *, broker, epochs, progress):
    model = MLPClassifier(hidden, learning_rate_init=0.003, random_state=0)
    with (
        fl.subscribe("train", broker=broker, job=job, batch_size=batch_size, timeout=60) as loader,
        fl.subscribe("test", broker=broker, job=job, batch_size=512, timeout=60) as held_out,
    ):
        bar = progress.add_task(f"{job}, batches of {batch_size}", total=epochs * len(loader), score="")
        while loader.epoch < epochs:
            for images, labels in loader:
                model.partial_fit(images.reshape(len(images), -1), labels, classes=range(10))
                progress.advance(bar)
            right = [model.predict(images.reshape(len(images), -1)) == labels for images, labels in held_out]
            accuracy = np.concatenate(right).mean()
            progress.update(bar, score=f"epoch {loader.epoch}, accuracy {accuracy:.1%}")
    return accuracy


@contextmanager
def daemon(*arguments):
    print("$ feedline", *arguments, flush=True)
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen([*FEEDLINE, *arguments], stderr=log) as process:
        try:
            yield
        finally:
            if process.poll():
                log.seek(0)
                print(log.read(), file=sys.stderr)
            process.terminate()


def main(epochs=30):
    with socket.create_server(("127.0.0.1", 0)) as free:
        broker = f"127.0.0.1:{free.getsockname()[1]}"
    here = os.path.relpath(__file__)
    with ExitStack() as running:
        os.environ["FEEDLINE_KEY_FILE"] = str(Path(running.enter_context(tempfile.TemporaryDirectory()), "key"))
        running.enter_context(daemon("broker", "--bind", broker))
        for _ in range(2):
            running.enter_context(daemon("produce", f"{here}:train", f"{here}:test", "--broker", broker, "--workers=1"))

        columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.fields[score]}"
        with threadpool_limits(1), Progress(*columns) as progress, ThreadPoolExecutor() as pool:
            shared = {"broker": broker, "epochs": epochs, "progress": progress}
            results = {job: pool.submit(train_a_model, job, **settings, **shared) for job, settings in JOBS.items()}
            accuracies = {job: result.result() for job, result in results.items()}

        report = json.loads(subprocess.check_output([*FEEDLINE, "status", "--broker", broker, "--json"]))
    for job, accuracy in accuracies.items():
        print(f"The {job} model reached {accuracy:.1%} on {len(test)} held-out digits.")
    made = next(stream["rows_made"] for stream in report["streams"] if stream["name"] == "train")
    print(f"Together they trained on {len(JOBS) * epochs * len(train):,} rows, and the producers made {made:,}.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
