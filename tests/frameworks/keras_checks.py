"""Keras through `as_keras()`. A process has one backend, so test_keras.py runs this file once for each."""

import json

import keras
import numpy as np
import pytest

import feedline as fl

ROWS, EPOCHS = 22, 3
with_and_without_len = pytest.mark.parametrize("sized", [True, False], ids=["len", "no len"])


def load(sized, workers=0):
    source = fl.indexed(range(ROWS)) if sized else fl.sharded(lambda shard: range(shard, ROWS, 2), 2)
    rows = source.shuffle(seed=0, buffer=8).map(lambda row: (np.float32([row / ROWS]), np.float32([row])))
    return fl.load(rows.batch(4), workers=workers)


class Seen(keras.metrics.Metric):
    """How often each id has reached the model."""

    def __init__(self):
        super().__init__(name="seen")
        self.counts = self.add_variable((ROWS,), "zeros")

    def update_state(self, ids, _, sample_weight=None):
        ids = keras.ops.cast(keras.ops.reshape(ids, (-1,)), "int32")
        self.counts.assign_add(keras.ops.sum(keras.ops.one_hot(ids, ROWS), axis=0))

    def result(self):
        return {f"id{row}": self.counts[row] for row in range(ROWS)}


def new_model(**options):
    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile(keras.optimizers.SGD(0.05), "mse", metrics=[Seen()], **options)
    return model


def counts(history, prefix=""):
    """For each epoch, by id."""
    return np.array([history.history[f"{prefix}id{row}"] for row in range(ROWS)]).T


@with_and_without_len
def test_fit_validate_and_resume_mid_epoch(sized):
    saved, model = {}, new_model()

    def save(step, logs):
        if step == 3 and not saved:
            saved.update(state=json.dumps(train.state_dict()), weights=callback.model.get_weights())

    with load(sized, workers=1) as train:
        callback = keras.callbacks.LambdaCallback(on_train_batch_end=save)
        options = {"epochs": EPOCHS, "verbose": 0}
        history = model.fit(train.as_keras(), validation_data=load(sized).as_keras(), callbacks=[callback], **options)
        assert (train.epoch, train.samples) == (EPOCHS, EPOCHS * ROWS)
    assert counts(history).tolist() == counts(history, "val_").tolist() == [[1] * ROWS] * EPOCHS
    unbroken, train = model.get_weights(), load(sized)
    model.set_weights(saved["weights"])
    train.load_state_dict(json.loads(saved["state"]))
    history = model.fit(train.as_keras(), initial_epoch=train.epoch, **options)
    assert counts(history).sum(axis=1).tolist() == [ROWS - 16, ROWS, ROWS]
    np.testing.assert_allclose(model.get_weights()[0], unbroken[0], rtol=1e-5)


def test_steps_per_epoch_skips_no_row():
    train = load(True)
    history = new_model(steps_per_execution=2).fit(train.as_keras(), epochs=3, steps_per_epoch=4, verbose=0)
    assert counts(history).sum(axis=0).tolist() == [2] * ROWS and train.step == 12


def test_predict_gives_every_row_in_order_and_class_weights_count():
    data = fl.arrays((np.arange(10, dtype="f4")[:, None], np.arange(10) % 2)).batch(4)
    model, loader = new_model(), fl.load(data, workers=0)
    assert model.predict(loader.as_keras(), verbose=0).ravel().tolist() == list(range(10))
    history = model.fit(loader.as_keras(), class_weight={0: 0.0, 1: 0.0}, verbose=0)
    assert history.history["loss"] == [0]


def test_padded_batches_may_get_wider_later():
    rows = fl.indexed([3] * 8 + [5, 2]).map(lambda length: (np.ones((length, 2), "f4"), np.float32([0])))
    model = keras.Sequential([keras.Input((None, 2)), keras.layers.GlobalMaxPooling1D(), keras.layers.Dense(1)])
    assert len(model.predict(fl.load(rows.batch(4, pad=0), workers=0).as_keras(), verbose=0)) == 10
    buckets = rows.bucket(lambda row: len(row[0]), [4], size=4)
    assert len(model.predict(fl.load(buckets, workers=0).as_keras(), verbose=0)) == 10


@pytest.mark.skipif(keras.backend.backend() != "jax", reason="only this backend reads ahead")
def test_the_batch_that_jax_holds_for_an_accelerator_counts_as_unread(monkeypatch):
    monkeypatch.setattr("jax.default_backend", lambda: "gpu")
    train, states = load(True), []
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: states.append(train.state_dict()))
    history = new_model(jit_compile=False).fit(train.as_keras(), epochs=2, callbacks=[callback], verbose=0)
    assert [state["step"] for state in states] == list(range(1, 13))
    assert counts(history).tolist() == [[1] * ROWS] * 2
