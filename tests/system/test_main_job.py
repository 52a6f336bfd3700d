"""The main job: photographs to several trainers, one production for all, and work in proportion to speed."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import numpy as np
import pytest
from cluster import wait_until
from namespaces import network  # noqa: F401
from PIL import Image

import feedline as fl

PHOTOS = """
import random
import numpy as np
from PIL import Image
import feedline as fl

def augment(image):
    side = random.randint(min(image.size) // 2, min(image.size))
    left, top = (np.random.randint(size - side + 1) for size in image.size)
    crop = image.resize((96, 96), Image.BILINEAR, (left, top, left + side, top + side))
    return np.asarray(crop)[:, :: fl.context().rng.choice([1, -1])]

train = fl.image_folder({root!r}).shuffle(seed=0).map(augment, field=0).batch(4)
"""


@pytest.fixture(params=["real", "made up"])
def photos(request, tmp_path):
    if request.param == "real":
        return request.getfixturevalue("shared") / "photos"
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(9, 120, 160, 3), dtype=np.uint8)):
        (tmp_path / "photos" / str(number % 2)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "photos" / str(number % 2) / f"{number}.jpg")
    return tmp_path / "photos"


def three_epochs(loader):
    return [[(part.dtype, part.shape, part.tobytes()) for batch in loader for part in batch] for _ in range(3)]


@pytest.mark.parametrize("hosts", ["one host", "five hosts"])
def test_photographs_reach_two_jobs_as_the_oracle_makes_them(request, processes, photos, hosts):
    places = [nullcontext] * 5
    if hosts == "five hosts":
        machines = [request.getfixturevalue("network").add_host() for _ in places]
        places, processes.address = [machine.entered for machine in machines], f"{machines[0].ip}:7700"
    source, names = PHOTOS.format(root=str(photos)), {"__name__": "photos"}
    (processes.folder / "photos.py").write_text(source)
    exec(source, names)
    with places[0]():
        processes.start_broker()
    producers = []
    for place in places[1:3]:
        with place():
            producers.append(processes.produce("photos.py:train", workers=2, wait=False))
    for producer in producers:
        producer.wait_for_log("joined the broker")

    def job(place, batch_size):
        with place():
            loader = processes.subscribe("train", batch_size=batch_size)
            return three_epochs(loader), loader.stats()

    with ThreadPoolExecutor() as pool:
        jobs = list(pool.map(job, places[3:], (None, 7)))
    for (epochs, stats), batch_size in zip(jobs, (None, 7)):
        assert epochs == three_epochs(fl.load(names["train"], workers=0, batch_size=batch_size))
        assert epochs[0] != epochs[1] != epochs[2]
        ways = stats["shared_memory_bytes"] > 0, stats["network_bytes"] > 0
        assert ways == (hosts == "one host", hosts == "five hosts")


@pytest.mark.parametrize("epochs", [40, pytest.param(600, marks=pytest.mark.soak)])
@pytest.mark.parametrize("memory", ["8MiB", "1GiB"])
def test_four_jobs_with_different_batch_sizes_cost_one_production(cluster, epochs, memory):
    calls = cluster.folder / "calls"

    def counted(row):
        with open(calls, "ab") as file:
            file.write(b".")
        time.sleep(0.0002)  # The producers are the limit. Otherwise jobs of unlike speeds drift apart, as they may.
        return np.full(128, row)

    rows = 1000
    cluster.produce("--memory", memory, workers=2, train=fl.indexed(range(rows)).shuffle(seed=0).map(counted))
    loaders = [cluster.subscribe("train", batch_size=size) for size in (16, 50, 64, 333)]
    list(map(len, loaders))

    def job(loader):
        return all(sorted(np.concatenate(list(loader))[:, 0]) == list(range(rows)) for _ in range(epochs))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(job, loaders))
    productions = calls.stat().st_size / (epochs * rows)
    print(f"productions: {productions:.3f}")
    assert 1 <= productions <= 1.1


def test_producers_join_and_leave_and_a_faster_one_gets_more_work(cluster):
    def slow_on_some(row):

        time.sleep(float(os.environ["ROW_S"]))
        return row

    targets = cluster.targets(train=fl.indexed(range(100_000)).map(slow_on_some).batch(10))

    def produce(row_s):
        return cluster.run("produce", *targets, "--broker", cluster.address, "--workers", 1, env={"ROW_S": row_s})

    def made():
        return {int(each["name"].rpartition("/")[2]): each["rows_made"] for each in cluster.status()["producers"]}

    slow, loader = produce("0.02"), cluster.subscribe("train")
    batches = list(loader.steps(2))
    fast = produce("0.002")
    before = wait_until(lambda: len(counts := made()) == 2 and counts)
    batches += loader.steps(50)
    after = made()
    assert after[fast.pid] - before[fast.pid] > 3 * (after[slow.pid] - before[slow.pid]) > 0
    assert slow.stop() == 0
    batches += loader.steps(30)
    assert np.concatenate(batches).tolist() == list(range(820))


def test_a_paused_job_stalls_nobody_and_misses_nothing(cluster):
    pipeline = fl.indexed(range(600)).shuffle(seed=0).map(lambda row: np.full(8192, row)).batch(10)
    cluster.produce("--memory", "4MiB", train=pipeline)
    paused, running = cluster.subscribe("train"), cluster.subscribe("train")
    first = list(paused.steps(3))
    expected = np.concatenate([batch[:, -1] for batch in fl.load(pipeline, workers=0).steps(120)])
    for batches in (list(running.steps(120)), first + list(paused.steps(117))):
        np.testing.assert_array_equal(np.concatenate([batch[:, -1] for batch in batches]), expected)


def test_the_next_epoch_is_fetched_while_the_trainer_is_busy(cluster):
    producer = cluster.produce(train=fl.arrays(np.arange(12)).batch(4))
    loader = cluster.subscribe("train")
    list(loader.steps(2))
    wait_until(lambda: loader.stats()["batches_ready"] >= 4, "prefetching")
    producer.kill()
    cluster.broker.kill()
    assert [len(list(loader)) for _ in range(2)] == [1, 3]
