"""`to="jax"` and `to="tensorflow"`, in training loops of their own."""

import json

import numpy as np
import pytest

import feedline as fl
from feedline.consumer.adapters import converter
from feedline.protocol.buffers import BufferPool

jax, tf = pytest.importorskip("jax"), pytest.importorskip("tensorflow")

ROWS = 22
PIPELINE = fl.indexed(range(ROWS)).shuffle(seed=0).map(lambda row: {"x": np.float32(row / ROWS), "id": row}).batch(4)
TYPES = {"jax": jax.Array, "tensorflow": tf.Tensor}
in_each = pytest.mark.parametrize("to", TYPES)


@jax.jit
def jax_step(weight, batch):
    loss, slope = jax.value_and_grad(lambda w: ((w * batch["x"] - 3 * batch["x"]) ** 2).mean())(weight)
    return weight - slope / 2, loss


@tf.function
def tensorflow_step(weight, batch):
    with tf.GradientTape() as tape:
        tape.watch(weight)
        loss = tf.reduce_mean((weight * batch["x"] - 3 * batch["x"]) ** 2)
    return weight - tape.gradient(loss, weight) / 2, loss


@in_each
@pytest.mark.parametrize("device", [None, "cpu"])
def test_a_model_trains_validates_and_resumes(to, device):
    step, as_tensor = {"jax": (jax_step, jax.numpy.asarray), "tensorflow": (tensorflow_step, tf.constant)}[to]

    def train(loader, weight):
        ids, saved = [], None
        while loader.epoch < 3:
            for batch in loader:
                assert isinstance(batch["id"], TYPES[to])
                weight, _ = step(weight, batch)
                ids += np.asarray(batch["id"]).tolist()
                saved = (json.dumps(loader.state_dict()), weight) if loader.step == 8 else saved
        return weight, ids, saved

    with fl.load(PIPELINE, workers=1, to=to, device=device) as loader:
        weight, ids, (state, saved_weight) = train(loader, as_tensor(0.0))
        assert max(float(step(weight, batch)[1]) for batch in loader) < 1e-3
    assert np.sort(np.reshape(ids, (3, ROWS))).tolist() == [list(range(ROWS))] * 3
    loader = fl.load(PIPELINE, workers=0, to=to, device=device)
    loader.load_state_dict(json.loads(state))
    resumed, later_ids, _ = train(loader, saved_weight)
    assert later_ids == ids[ROWS + 8 :] and float(resumed) == float(weight)


@in_each
def test_a_large_batch_is_not_copied_and_its_memory_is_not_reused_while_it_lives(to):
    pool = BufferPool()
    array = pool.empty((2**20,), np.dtype("f4"))
    array[:], address = 1, array.ctypes.data
    tensor = converter(to, None)(array)
    del array
    pool.empty((2**20,), np.dtype("f4")).fill(2)
    shown = np.from_dlpack(tensor)
    assert shown.ctypes.data == address and (shown == 1).all()


@in_each
def test_odd_dtypes_and_alignments(to):
    import ml_dtypes

    convert = converter(to, None)
    unaligned = np.ones(2**16 + 1, "f4")[1:]
    for array in (unaligned, np.ones(2**16, ml_dtypes.bfloat16), np.ones(2**17, bool), np.ones((0, 2), "u2")):
        result = np.asarray(convert(array)[:])
        assert result.dtype == array.dtype and np.array_equal(result, array)


def test_jax_never_cuts_an_integer_short():
    loader = fl.load(fl.arrays(np.array([1, 2**40])).batch(2), workers=0, to="jax")
    with pytest.raises(fl.ShapeError, match="jax_enable_x64"):
        list(loader)
    with jax.enable_x64():
        assert [batch.tolist() for batch in loader] == [[1, 2**40]]


def test_jax_takes_a_sharding():
    sharding = jax.NamedSharding(jax.make_mesh((1,), ("rows",), devices=jax.devices()[:1]), jax.P("rows"))
    assert next(iter(fl.load(PIPELINE, workers=0, to="jax", device=sharding)))["x"].sharding == sharding


@in_each
def test_a_device_that_is_not_there_is_refused(to):
    with pytest.raises(fl.UsageError, match="isn't one of"):
        fl.load(PIPELINE, workers=0, to=to, device="gpu:99")
