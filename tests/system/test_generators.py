"""Generators, served: exact, repeatable and resumable."""

import asyncio
import json
import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import feedline as fl


def shards_of(*lengths, **options):
    return fl.sharded(iter, [range(10_000 * n, 10_000 * n + length) for n, length in enumerate(lengths)], **options)


def rows_of(batches):
    return [row for batch in batches for row in batch.tolist()]


class Logged:
    """Shards of `rows` numbers, which note each opening in a file."""

    def __init__(self, path, rows, width=None):
        self.path, self.rows, self.width = path, rows, width
        path.touch()

    def __call__(self, shard):
        with self.path.open("a") as log:
            print(json.dumps([fl.context().epoch, shard]), file=log)
        for row in range(shard * self.rows, (shard + 1) * self.rows):
            yield row if self.width is None else np.full(self.width, row)

    def openings(self):
        """How often each shard was opened for epoch 0."""
        return Counter(shard for epoch, shard in map(json.loads, self.path.read_text().splitlines()) if epoch == 0)


def in_step_order(by_rank):
    assert len(set(map(len, by_rank))) == 1 and all(len(batch) for batches in by_rank for batch in batches)
    return [row for step in zip(*by_rank) for row in rows_of(step)]


def test_saved_at_each_step_a_job_resumes_with_the_remaining_rows(cluster):
    source = shards_of(40, 0, 25, 1, 33, 12, 9, interleave=2, parallel=2)
    pipeline = source.filter(lambda row: row % 5).shuffle(seed=3, buffer=100).batch(7)
    cluster.produce(workers=2, train=pipeline)
    epoch = rows_of(pipeline)
    with cluster.subscribe("train") as loader:
        saves = [(loader.samples, loader.state_dict()) for _ in loader]
    assert sorted(epoch) == sorted(row for row in source if row % 5) and len(saves) == 14
    for ranks in (2, 3):
        loaders = [cluster.subscribe("train", rank=rank, world_size=ranks) for rank in range(ranks)]
        for done, state in saves:
            for loader in loaders:
                loader.load_state_dict(json.loads(json.dumps(state)))
            rest = in_step_order([list(loader) for loader in loaders])
            assert rest == (epoch[done:] if len(epoch) - done >= ranks else [])


def test_finished_shards_are_not_made_again(tmp_path):
    shards = Logged(tmp_path / "log", 50)
    pipeline = fl.sharded(shards, 40, interleave=1, parallel=2).filter(bool).shuffle(buffer=20).batch(10)
    with fl.load(pipeline, workers=0) as loader:
        list(loader.steps(190))
        state, rest = loader.state_dict(), rows_of(loader)
    shards.path.write_text("")
    with fl.load(pipeline, workers=2) as loader:
        loader.load_state_dict(state)
        assert rows_of(loader) == rest and len(rest) == 99
    assert shards.openings() == Counter({row // 50 for row in rest})


def test_finished_ranges_are_not_made_again():
    made = []
    pipeline = fl.indexed(range(20_000)).map(lambda row: made.append(row) or row).filter(bool).batch(100)
    first, second = fl.load(pipeline, workers=0), fl.load(pipeline, workers=0)
    list(first.steps(190))
    second.load_state_dict(first.state_dict())
    made.clear()
    assert rows_of(second) == list(range(19_001, 20_000)) and min(made) > 19_000 - 256


def test_a_state_saved_at_the_epochs_edge(cluster):
    pipeline = shards_of(10, 6).shuffle(buffer=4).batch(4)
    cluster.produce(train=pipeline)
    with cluster.subscribe("train") as loader:
        inside = [loader.state_dict() for _ in loader][-1]
        after, second = loader.state_dict(), rows_of(loader)
        loader.load_state_dict(inside)
        assert (loader.epoch, rows_of(loader), loader.epoch, rows_of(loader)) == (0, [], 1, second)
        loader.load_state_dict(after)
        assert (loader.epoch, rows_of(loader)) == (1, second) and second != rows_of(pipeline)


@pytest.mark.parametrize(("lengths", "workers"), [((0, 1, 1000), 2), ((1000,), 8)])
def test_uneven_shards_give_ranks_equal_steps(cluster, lengths, workers):
    source = shards_of(*lengths)
    cluster.produce(workers=workers, train=source.filter(lambda row: row % 7 != 3).batch(8))
    barrier = threading.Barrier(4, timeout=60)

    def train(rank):
        return [(batch, barrier.wait())[0] for batch in cluster.subscribe("train", rank=rank, world_size=4)]

    with ThreadPoolExecutor(4) as ranks:
        assert in_step_order(list(ranks.map(train, range(4)))) == [row for row in source if row % 7 != 3]


@pytest.mark.parametrize("tail", ["even", "drop", "uneven"])
def test_a_ranks_batches_are_the_same_whether_or_not_the_length_is_known(tail):
    for count, ranks in [(21, 1), (21, 2), (21, 4), (21, 8), (16, 4), (17, 4), (33, 4), (4, 4)]:
        known, unknown = (
            [
                [
                    batch.tolist()
                    for batch in fl.load(source.batch(4), workers=0, rank=rank, world_size=ranks, tail=tail)
                ]
                for rank in range(ranks)
            ]
            for source in (fl.indexed(range(count)), shards_of(count))
        )
        kept = count - count % (4 * ranks) if tail == "drop" else count
        assert known == unknown and sorted(row for batches in known for b in batches for row in b) == list(range(kept))
        assert tail == "uneven" or len(set(map(len, known))) == 1


def test_too_few_rows_are_an_error_on_every_rank(cluster):
    cluster.produce(three=shards_of(2, 1).batch(2), ten=shards_of(10).batch(1), none=shards_of(9).filter(lambda _: 0))
    for rank in range(4):
        with pytest.raises(fl.UsageError, match="3 rows, too few to give 4 ranks"):
            next(iter(cluster.subscribe("three", rank=rank, world_size=4)))
        with pytest.raises(fl.UsageError, match=r'4 ranks.*tail="drop"'):
            next(iter(cluster.subscribe("ten", rank=rank, world_size=4)))
    with pytest.raises(fl.FeedlineError, match="gives no rows"):
        list(cluster.subscribe("none").steps(5))


def test_shards_sorted_by_class_train_as_well_as_a_full_shuffle(shared):
    names = [shared / "idx" / f"notmnist-t10k-{part}-ubyte.gz" for part in ("images-idx3", "labels-idx1")]
    images, labels = (next(iter(fl.read_idx(name).batch(10_000))) for name in names)
    pixels = images.reshape(-1, 784).astype(np.float32) / 255 - 0.5
    held_out = np.arange(10_000) % 5 == 0
    by_class = np.flatnonzero(~held_out)[labels[~held_out].argsort(kind="stable")]

    def accuracy(rows):
        weights, loader = np.zeros((784, 10), np.float32), fl.load(rows.batch(64), workers=0)
        for step, batch in enumerate(loader.steps(375)):
            odds = np.exp(pixels[batch] @ weights)
            errors = odds / odds.sum(axis=1, keepdims=True) - np.eye(10, dtype=np.float32)[labels[batch]]
            weights -= 0.1 * (1 - step / 375) * pixels[batch].T @ errors / len(batch)
        return ((pixels[held_out] @ weights).argmax(axis=1) == labels[held_out]).mean()

    shards = fl.sharded(iter, np.split(by_class, 40)).shuffle(buffer=1000)
    assert min(len(set(labels[batch])) for batch in shards.batch(64)) >= 3
    full, sharded, unshuffled = map(accuracy, (fl.arrays(by_class).shuffle(), shards, fl.arrays(by_class)))
    print(f"full shuffle {full:.2%}, shards {sharded:.2%}, sorted {unshuffled:.2%}")
    assert full > 0.85 and abs(full - sharded) < 0.01 and unshuffled < full - 0.02


def test_a_batch_holds_rows_of_several_shards():
    source = shards_of(*[200] * 20).shuffle(buffer=100)
    assert all(len(set(batch // 10_000)) >= 4 for batch in source.batch(32))
    assert all(len(set(batch // 10_000)) >= 3 for batch in source.batch(40).map(abs))


def test_training_and_validation_share_one_worker_and_a_small_arena(cluster, tmp_path):
    wide = fl.sharded(Logged(tmp_path / "log", 40, width=8192), 6)  # 64 KiB a row, and 15 MiB an epoch.
    train, val = wide.shuffle(buffer=12).batch(4), wide.take(50).batch(8)
    cluster.produce("--memory", "2MiB", train=train, val=val)
    training, validation, trained = cluster.subscribe("train"), cluster.subscribe("val"), []
    for _ in range(4):
        trained += [batch[:, -1] for batch in training.steps(15)]
        assert rows_of(batch[:, -1] for batch in validation) == rows_of(batch[:, -1] for batch in val)
    assert rows_of(trained) == rows_of(batch[:, -1] for batch in train)


def test_two_jobs_far_apart_in_one_shard_make_it_at_most_twice(cluster, tmp_path):
    shard = Logged(tmp_path / "log", 20_000, width=512)  # 80 MB, of which the arena holds a tenth.
    cluster.produce("--memory", "8MiB", workers=2, train=fl.sharded(shard, 1).batch(50))
    ahead, behind = cluster.subscribe("train"), cluster.subscribe("train")
    firsts = {ahead: [], behind: []}
    for loader, steps in [(ahead, 200), *[(behind, 2), (ahead, 2)] * 100, (behind, 200)]:
        firsts[loader] += [batch[0, -1] for batch in loader.steps(steps)]
    assert firsts[ahead] == firsts[behind] == list(range(0, 20_000, 50))
    assert shard.openings()[0] <= 2


def test_a_billion_shuffled_rows_are_served_from_anywhere(cluster):
    shuffled = fl.indexed(range(10**9)).shuffle().batch(1000)
    cluster.produce(train=shuffled)
    served, local = cluster.subscribe("train"), fl.load(shuffled, workers=0)
    state = served.state_dict()
    for state["cursor"]["row"] in (0, 950_000_000):
        served.load_state_dict(state), local.load_state_dict(state)
        assert rows_of(served.steps(3)) == rows_of(local.steps(3))


def test_no_two_tasks_or_epochs_share_random_numbers(cluster):
    import torch

    own = np.random.default_rng(0)

    def draw(_=None):
        drawn = torch.rand((), dtype=torch.float64).item()
        return [fl.context().rng.random(), random.random(), np.random.random(), drawn, own.random()]

    def drawing(_):
        return (draw() for _ in range(40))

    pipelines = {
        "indexed": fl.indexed(range(300)).map(draw),
        "filtered": fl.indexed(range(600)).filter(bool).map(draw),
        "sharded": fl.sharded(drawing, 9, interleave=2, parallel=3).map(lambda row: row + draw()),
    }
    cluster.produce(**{f"{name}1": pipeline.batch(16) for name, pipeline in pipelines.items()}, wait=False)
    cluster.produce(**{f"{name}4": pipeline.batch(16) for name, pipeline in pipelines.items()}, workers=4)
    for name, pipeline in pipelines.items():
        loaders = fl.load(pipeline.batch(16), workers=0), cluster.subscribe(f"{name}1"), cluster.subscribe(f"{name}4")
        oracle, on_one, on_four = (np.concatenate([*loader, *loader]).ravel().tolist() for loader in loaders)
        assert oracle == on_one == on_four and len(set(oracle)) == len(oracle)


def test_params_reach_the_whole_next_epoch_of_one_job(cluster):
    def sized(_):
        return [(fl.context().epoch, fl.context().params.get("size", 0))] * 10

    cluster.produce(train=fl.sharded(sized, 3).batch(10))
    steered, other = cluster.subscribe("train"), cluster.subscribe("train")

    def seen(loader):
        return Counter(row for batch in loader for row in zip(*batch))

    for number, _ in enumerate(steered):
        if number == 2:
            assert [seen(other), seen(other)] == [{(0, 0): 30}, {(1, 0): 30}]  # So epoch 1 has been made.
            steered.set_params(size=128)
    assert seen(steered) == {(1, 128): 30}
    steered.set_epoch(5)
    assert (seen(steered), seen(other)) == ({(5, 128): 30}, {(2, 0): 30})


def test_start_current_joins_a_running_job(cluster):
    pipeline = shards_of(*[500] * 8).shuffle(buffer=50).batch(10)
    cluster.produce(train=pipeline)
    running = cluster.subscribe("train", prefetch=2, start=3)
    list(running.steps(200))
    late, oracle = cluster.subscribe("train", start="current"), fl.load(pipeline, workers=0, start=3)
    assert late.epoch == 3
    short = rows_of(late)
    assert 0 < len(short) < 4000 and short == rows_of(oracle)[-len(short) :]
    assert rows_of(late) == rows_of(oracle)


def test_a_shard_that_does_not_repeat_is_named_on_every_rank(cluster):
    def unseeded(_):
        chance = random.SystemRandom()
        return (np.full(512, row) for row in range(20_000) if chance.random() < 0.5)

    pipeline = fl.sharded(unseeded, ["part-7"]).batch(10)
    first = cluster.produce("--memory", "4MiB", train=pipeline)
    ranks = [cluster.subscribe("train", rank=rank, world_size=2, prefetch=2) for rank in range(2)]
    for loader in ranks:
        list(loader.steps(5))
    first.kill()
    cluster.produce("--memory", "4MiB", train=pipeline)
    for loader in ranks:
        with pytest.raises(fl.Mismatch, match=r"shard part-7 is unrepeatable.*fl\.live"):
            list(loader)


@pytest.mark.parametrize(
    "step",
    [
        lambda rows, chance: rows.filter(chance),
        lambda rows, chance: rows.flat_map(lambda row: [row] * chance(row)),
        lambda rows, chance: rows.apply(lambda rows: filter(chance, rows)),
        lambda rows, chance: rows.bucket(chance, [0], size=4),
        lambda rows, chance: rows.apply(lambda rows: sorted(rows, key=chance)),
        lambda rows, chance: rows.map(abs).flat_map(lambda row: sorted([row, -row], key=chance)),
    ],
)
def test_a_step_that_does_not_repeat_is_a_mismatch_on_resuming(step):
    pipeline = step(shards_of(900), lambda _: random.SystemRandom().randrange(2))
    first, second = fl.load(pipeline, workers=0), fl.load(pipeline, workers=0)
    list(first.steps(100))
    second.load_state_dict(first.state_dict())
    with pytest.raises(fl.Mismatch, match="unrepeatable"):
        list(second)


@pytest.mark.parametrize("then", [lambda rows: rows, lambda rows: rows.apply(iter).flat_map(lambda row: [row])])
def test_unseeded_augmentation_in_a_map_never_fails_a_job(then):
    augmented = shards_of(90, 90).map(lambda row: row + random.SystemRandom().random())
    pipeline = then(augmented).shuffle(buffer=20).batch(10)
    first, second = fl.load(pipeline, workers=0), fl.load(pipeline, workers=0)
    list(first.steps(5))
    second.load_state_dict(first.state_dict())
    assert list(map(int, rows_of(second))) == list(map(int, rows_of(first)))


def test_arrays_of_objects_resume_in_another_process():
    pipeline = fl.sharded(lambda shard: (np.array([f"row {n}", n], object) for n in range(300)), 1)
    with fl.load(pipeline, workers=0) as first, fl.load(pipeline, workers=1) as second:
        list(first.steps(100))
        second.load_state_dict(first.state_dict())
        assert list(second) == [[f"row {n}", n] for n in range(100, 300)]


def test_an_error_that_looks_like_the_end_is_an_error(cluster):
    def stop_at_50(row):
        if row == 50:
            raise StopIteration
        return row + 1

    class Short:
        def __len__(self):
            return 100

        def __getitem__(self, index):
            return range(50)[index]

    async def read(loader):
        return [batch async for batch in loader]

    pipelines = {"getitem": fl.indexed(Short())}
    for name, source in (("indexed", fl.indexed(range(100))), ("sharded", shards_of(100))):
        pipelines |= {f"{name}_map": source.map(stop_at_50), f"{name}_filter": source.filter(stop_at_50)}
    cluster.produce(**pipelines)
    for name, pipeline in pipelines.items():
        for run in (lambda _, p=pipeline: list(p), list, lambda loader: asyncio.run(read(loader))):
            with pytest.raises(fl.RemoteError, match=r"(StopIteration|IndexError).*\n.* (row|sample) 50 of"):
                run(cluster.subscribe(name))


def test_a_long_replay_is_progress(cluster, tmp_path):
    slow = tmp_path / "slow"

    def dawdling(_):
        for row in range(1000):
            time.sleep(0.004 * (row < 950 and slow.exists()))
            yield row

    pipeline = fl.sharded(dawdling, 1).batch(10)
    with fl.load(pipeline, workers=0) as loader:
        list(loader.steps(95))
    slow.touch()
    cluster.produce("--sample-timeout", 2, train=pipeline)
    resumed = cluster.subscribe("train", timeout=2.5)
    resumed.load_state_dict(loader.state_dict())
    assert rows_of(resumed) == list(range(950, 1000))


def test_spare_iterators_and_peeks_cost_a_generator_no_row(cluster):
    pipeline = shards_of(30, 0, 21).shuffle(buffer=8).batch(4)
    cluster.produce(train=pipeline)
    ranks = [cluster.subscribe("train", rank=rank, world_size=2) for rank in range(2)]
    iter(ranks[0])
    next(iter(ranks[1]))
    assert in_step_order([list(loader) for loader in ranks]) == rows_of(pipeline)
