"""A loader as Keras 3's own kind of input. Its public kinds can't end an epoch early, nor take back a peek."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING, Any

from feedline.consumer.adapters.callers import calling_method
from feedline.protocol.errors import UsageError
from feedline.protocol.extras import need

if TYPE_CHECKING:
    from feedline.consumer.loader import Loader
    from feedline.consumer.passes import Passes

    DataAdapter = object
else:
    DataAdapter = need("keras.src.trainers.data_adapters.data_adapter").DataAdapter

_keras, _utils = need("keras"), need("keras.src.trainers.data_adapters.data_adapter_utils")
_BATCHES_FOR_A_SIGNATURE = 2


class KerasInput(DataAdapter):
    """For `fit`, `evaluate`, `predict` and `validation_data`. Keras's EpochIterator drives it."""

    batch_size = has_partial_batch = partial_batch_size = None

    def __init__(self, loader: Loader, passes: Passes) -> None:
        self._loader, self._passes = loader, passes
        self._class_weight: dict[int, float] | None = None
        self._counts_steps = False  # Whether Keras ends its epochs by a number of steps that it was given.
        self._began_at: dict[str, Any] | None = None  # Of the batches that Keras is reading, until its epoch ends.

    @property
    def num_batches(self) -> int | None:
        caller = calling_method(("keras",), "EpochIterator")
        if caller and caller.f_code.co_name == "__init__":  # It hands these to its own adapters only.
            self._class_weight = caller.f_locals["class_weight"]
            self._counts_steps, self._began_at = bool(caller.f_locals["self"].steps_per_epoch), None
            if self._passes.trained_up_to:  # An earlier call left batches that it had taken and not trained on.
                self._loader.load_state_dict(self._loader.state_dict())
        try:
            return None if self._counts_steps else len(self._loader)
        except TypeError:
            return None

    def on_epoch_begin(self) -> None:
        if caller := calling_method(("keras",), "EpochIterator"):
            # It would take the first epoch's steps, even a resumed one's, as a limit for all later ones.
            caller.f_locals["self"]._num_batches = self.num_batches

    def on_epoch_end(self) -> None:
        began_at, self._began_at = self._began_at, None
        caller = calling_method(("keras",), "EpochIterator")
        if began_at and caller and caller.f_code.co_name == "reset":  # It only wanted to build the model.
            self._loader.load_state_dict(began_at)

    def _batches(self, held: int = 0) -> Iterator[Any]:
        """One of Keras's epochs, or all of them if it counts steps. It takes `held` batches at a time, a step early."""
        loader = self._loader
        self._began_at = self._passes.state_now()
        batches = loader.steps() if self._counts_steps else self._rest_of_an_epoch()
        while True:
            before = self._passes.state_now() if held else None
            group = list(islice(batches, held or 1))
            self._passes.trained_up_to = before if group else None
            if not group:
                return
            yield from map(self._weighted, group)

    def _rest_of_an_epoch(self) -> Iterator[Any]:
        """Never nothing, which Keras can't take. With the last batch, the state is the next epoch's start."""
        loader = self._loader
        for _ in range(2):
            epoch, handed = loader.epoch, False
            for batch in loader:
                handed = True
                self._passes.leave_a_finished_epoch()
                yield batch
            if handed:
                return
        raise UsageError(f"epoch {epoch} of {loader!r} has no batch for this rank")

    def _weighted(self, batch: Any) -> Any:
        batch = tuple(batch) if isinstance(batch, list) else batch
        if self._class_weight is None:
            return batch
        if not isinstance(batch, tuple) or len(batch) != 2:
            raise UsageError("class_weight needs batches of (inputs, targets), with no weights of their own")
        return *batch, _utils.class_weight_to_sample_weights(batch[1], self._class_weight)

    def get_numpy_iterator(self) -> Any:
        return _utils.get_numpy_iterator(self._batches())

    def get_jax_iterator(self, super_batch: int | None = None) -> Any:
        jax = need("jax")
        batches = _utils.get_jax_iterator(self._batches(0 if jax.default_backend() == "cpu" else super_batch or 1))
        return _utils.super_batch_iterator(batches, super_batch, stack_fn=jax.numpy.stack) if super_batch else batches

    def get_torch_dataloader(self) -> Any:
        return _utils.get_torch_dataloader(self._batches())

    def get_tf_dataset(self) -> Any:
        tf, loader = need("tensorflow"), self._loader
        state = self._passes.state_now()
        first = list(map(self._weighted, loader.steps(_BATCHES_FOR_A_SIGNATURE)))
        loader.load_state_dict(state)
        signature = _utils.get_tensor_spec(first)
        info = self._passes.connection.info
        padded = info.pad is not None or any(part.label.startswith("bucket") for part in info.parts)
        if padded:  # The first batches may be equally wide by chance.
            signature = _keras.tree.map_structure(lambda spec: _any_width(tf, spec), signature)
        options = tf.data.Options()
        options.experimental_optimization.inject_prefetch = False  # It would move the state ahead of the model.
        return tf.data.Dataset.from_generator(self._batches, output_signature=signature).with_options(options)


def _any_width(tf: Any, spec: Any) -> Any:
    return tf.TensorSpec([None if axis < 2 else size for axis, size in enumerate(spec.shape)], spec.dtype)
