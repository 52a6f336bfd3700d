"""Memory, descriptors and CPU time: what Feedline itself takes."""

import os
import shutil
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from cluster import wait_until

import feedline as fl

MIB = 2**20
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def anonymous_bytes(process):
    with open(f"/proc/{process.pid}/status") as status:
        return 1024 * next(int(line.split()[1]) for line in status if line.startswith("RssAnon"))


def daemons_of(cluster, producer):
    return [psutil.Process(cluster.broker.pid), psutil.Process(producer.pid), *producer.descendants()]


def test_rows_of_50_mb_pass_within_the_memory(cluster, way):
    pipeline = fl.indexed(range(8)).map(lambda row: np.full(50_000_000, row, np.uint8)).batch(1)
    producer = cluster.produce("--memory", "128MiB", workers=2, train=pipeline)
    assert [(batch.min(), batch.max()) for batch in cluster.subscribe("train")] == [(row, row) for row in range(8)]
    (report,) = cluster.status()["producers"]
    assert report["used_bytes"] <= report["memory_bytes"] == 128 * MIB
    assert psutil.Process(producer.pid).memory_info().rss < (128 + 120) * MIB
    assert psutil.Process(cluster.broker.pid).memory_info().rss < 100 * MIB


def test_a_row_larger_than_the_memory_is_an_error_with_both_sizes(cluster):
    cluster.produce("--memory", "1MiB", train=fl.indexed(range(4)).map(lambda row: np.zeros(3 * MIB, np.uint8)))
    with pytest.raises(fl.FeedlineError) as caught:
        list(cluster.subscribe("train"))
    assert all(text in str(caught.value) for text in ("3 MiB", "1 MiB", "--memory"))


def test_a_step_larger_than_the_memory_goes_through(cluster, way):
    cluster.produce("--memory", "1MiB", train=fl.indexed(range(64)).map(lambda row: np.full(40_000, row)).batch(4))
    ranks = [cluster.subscribe("train", job="wide", rank=rank, world_size=8) for rank in range(8)]
    assert [row for step in zip(*ranks) for batch in step for row in batch[:, -1]] == list(range(64))


def test_a_small_dev_shm_does_not_matter(processes):
    mount = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("can't mount a /dev/shm of its own here")
    script = """
        import os, numpy as np, feedline as fl
        loader = fl.load(fl.indexed(range(40)).map(lambda row: np.full(2**19, row)).batch(10), workers=2)
        assert [batch[:, -1].sum() for batch in list(loader)] == [45, 145, 245, 345]
        assert not os.listdir("/dev/shm") and loader.stats()["shared_memory_bytes"] >= 160 * 2**20
    """
    assert processes.python(script, prefix=mount).wait() == 0


def test_a_private_cluster_keeps_no_rows_for_other_jobs():
    def dear(row):
        time.sleep(0.004)
        return np.full(200_000, row % 256, np.uint8)

    with fl.load(fl.indexed(range(10**6)).map(dear).batch(10), workers=2) as loader:
        assert sum(map(len, loader.steps(250))) == 2500  # 477 MiB.
        assert max(child.memory_info().shared for child in psutil.Process().children(recursive=True)) < 160 * MIB


def test_kept_labels_keep_no_descriptor_and_no_image(processes):
    script = """
        import resource, psutil, numpy as np, feedline as fl
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        labels = np.arange(1000)
        loader = fl.load(fl.arrays((np.zeros((1000, 2**14), np.uint8), labels)).batch(2), workers=2)
        me, kept = psutil.Process(), [label for _, label in loader.steps(2000)]
        descriptors, private = me.num_fds(), me.memory_info().rss - me.memory_info().shared
        kept += [label for _, label in loader.steps(18_000)]  # 562 MiB of images.
        assert me.num_fds() == descriptors
        assert me.memory_info().rss - me.memory_info().shared < private + 64 * 2**20
        assert np.array_equal(np.concatenate(kept), np.tile(labels, 40))
    """
    assert processes.python(script).wait() == 0


@pytest.mark.parametrize("batches", [20_000, pytest.param(1_000_000, marks=pytest.mark.soak)])
@pytest.mark.parametrize("prefetch", [None, 8])
def test_memory_and_descriptors_are_flat(cluster, way, batches, prefetch):
    pipeline = fl.arrays((np.zeros((20_000, 64), np.uint8), np.arange(20_000))).shuffle(seed=0).batch(8)
    producer = cluster.produce("--memory", "64MiB", workers=2, train=pipeline)
    loader, samples = cluster.subscribe("train", prefetch=prefetch), []
    for _ in range(4):
        assert sum(1 for _ in loader.steps(batches // 4)) == batches // 4
        watched = [psutil.Process(), *daemons_of(cluster, producer)]
        samples.append([(anonymous_bytes(process), process.num_fds()) for process in watched])
    growth = np.subtract(samples[-1], samples[0])
    print(f"growth in bytes and descriptors (trainer, broker, supervisor, zygote, workers): {growth.tolist()}")
    assert (growth[:, 0] < 8 * MIB).all() and (growth[:, 1] <= 0).all()


@pytest.mark.soak
def test_workers_share_the_index_of_a_million_pictures(cluster):
    from PIL import Image

    root = cluster.folder / "pictures"
    for label in range(50):  # A file can have only so many links.
        (root / str(label)).mkdir(parents=True)
        Image.new("RGB", (1, 1)).save(first := root / str(label) / "first.bmp")
        for number in range(1, 20_000):
            os.link(first, root / str(label) / f"picture_{number:012}.bmp")
    (cluster.folder / "many.py").write_text(
        "import feedline as fl\ntrain = fl.image_folder('pictures').shuffle(seed=0).batch(1000)\n"
    )
    producer, private = cluster.produce("many.py:train", "--memory", "64MiB", workers=8), []
    loader = cluster.subscribe("train")
    for _ in range(2):
        assert sum(len(labels) for _, labels in loader) == 1_000_000
        private.append(max(worker.memory_full_info().uss for worker in producer.descendants()[1:]))
    shutil.rmtree(root)
    as_a_list = 1_000_000 * (8 + sys.getsizeof("pictures/0/picture_000000000001.bmp"))
    print(f"private bytes of the largest worker, by epoch: {private}; a list of the names: {as_a_list}")
    assert private[1] < as_a_list / 3 and private[1] < private[0] + 4 * MIB


@pytest.mark.soak
def test_slow_tiny_rows_keep_eight_workers_busy():
    with fl.load(fl.indexed(range(400)).map(lambda row: time.sleep(0.05) or row).batch(16), workers=8) as loader:
        list(loader.steps(1))
        began = time.monotonic()
        rows = sum(map(len, loader.steps(100)))
        busy = rows * 0.05 / 8 / (time.monotonic() - began)
    print(f"busy: {busy:.1%}")
    assert busy >= 0.85


@pytest.mark.soak
def test_idle_daemons_rest(cluster):
    producer = cluster.produce(workers=8, train=fl.arrays(np.arange(1000)).batch(10))
    list(cluster.subscribe("train").steps(1))
    wait_until(lambda: len(producer.descendants()) == 9)
    time.sleep(1)
    daemons = daemons_of(cluster, producer)
    before = [sum(process.cpu_times()[:2]) for process in daemons]
    time.sleep(10)
    shares = [(sum(process.cpu_times()[:2]) - then) / 10 for process, then in zip(daemons, before)]
    print(f"of a core: broker {shares[0]:.2%}, producer with its workers {sum(shares[1:]):.2%}")
    assert sum(shares) < 0.01


@pytest.mark.soak
def test_import_and_the_first_batch_are_quick(processes):
    script = """
        import time
        began = time.monotonic()
        import feedline as fl
        imported = time.monotonic()
        next(iter(fl.load(fl.indexed(range(1000)).map(lambda row: row + 1).batch(32), workers=8)))
        print("seconds:", imported - began, time.monotonic() - imported)
    """
    runs = []
    for _ in range(5):
        trainer = processes.python(script)
        runs.append(list(map(float, trainer.wait_for_log(r"seconds: (\S+) (\S+)\n").groups())))
        trainer.wait()
    importing, first_batch = np.median(runs, axis=0)
    print(f"import: {importing:.3f} s, first batch: {first_batch:.3f} s")
    assert importing < 0.3 and first_batch < 1
