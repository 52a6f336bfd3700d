"""Hugging Face's Trainer, with pipelines or loaders as its data sets."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import cached_property
from itertools import chain, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

from feedline.consumer.loader import Loader
from feedline.embedded import load
from feedline.producer.pipeline import Pipeline
from feedline.protocol.errors import UsageError
from feedline.protocol.extras import need

_torch, _accelerate = need("torch"), need("accelerate.utils")
if TYPE_CHECKING:
    _Trainer: Any
else:
    _Trainer = need("transformers").Trainer

STATE_FILE = "feedline_state.json"


class Trainer(_Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, where a data set may also be a pipeline or a loader.

    For one of its subclasses, put this class first: `class Mine(Trainer, Seq2SeqTrainer)`.
    """

    _train_loader: Loader | None = None

    @cached_property
    def _eval_loaders(self) -> dict[tuple[str | None, int], tuple[Pipeline, Loader]]:
        return {}

    def _get_dataloader(
        self, dataset: Any, description: str, batch_size: int, *args: Any, is_training: bool = False, **kwargs: Any
    ) -> Any:
        if not isinstance(dataset, Pipeline | Loader):
            self._train_loader = None if is_training else self._train_loader
            return super()._get_dataloader(dataset, description, batch_size, *args, is_training=is_training, **kwargs)
        if is_training:
            if isinstance(dataset, Pipeline):
                dataset = self._load(dataset, description, batch_size, "even")
            self._train_loader = dataset
            return _Steps(dataset)
        if isinstance(dataset, Pipeline):
            # The Trainer asks anew for each evaluation, and workers take a moment to start.
            kept, key = self._eval_loaders, (kwargs.get("dataloader_key"), batch_size)
            if key not in kept or kept[key][0] is not dataset:
                kept[key] = dataset, self._load(dataset, description, batch_size, "uneven")
            dataset = kept[key][1]
            dataset.set_epoch(0)
        return _Evaluation(dataset, self.accelerator, batch_size)

    def _load(self, pipeline: Pipeline, description: str, batch_size: int, tail: str) -> Loader:
        if self.get_tp_size() * self.get_cp_size() * self.get_sp_size() > 1:
            raise UsageError(
                "with tensor, context or sequence parallelism, several ranks must get the same rows. Pass a loader "
                "made with the data-parallel rank= and world_size=, in place of the pipeline."
            )
        options = {}
        if not pipeline.whole:
            collate = self._get_collator_with_removed_columns(self.data_collator, description=description)
            options = {"batch_size": batch_size, "collate_fn": collate}
        tail = "drop" if self.args.dataloader_drop_last else tail
        device = self.args.device if self.args.device.type == "cuda" else None
        return load(pipeline, workers=self.args.dataloader_num_workers or None, tail=tail, device=device, **options)

    def _save_checkpoint(self, model: Any, trial: Any, *args: Any, **kwargs: Any) -> None:
        if self._train_loader and self.args.should_save:  # First, so that no checkpoint looks whole without it.
            folder = Path(self._get_output_dir(trial=trial), f"checkpoint-{self.state.global_step}")
            folder.mkdir(parents=True, exist_ok=True)
            (folder / STATE_FILE).write_text(json.dumps(self._train_loader.state_dict()))
        super()._save_checkpoint(model, trial, *args, **kwargs)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint and self._train_loader and not self.args.ignore_data_skip:
            path = Path(checkpoint, STATE_FILE)
            if not path.is_file():
                raise UsageError(
                    f"{checkpoint} has no {STATE_FILE}, so its place in the data is unknown. "
                    "To resume with the data's first epoch, set ignore_data_skip=True."
                )
            self._train_loader.load_state_dict(json.loads(path.read_text()))

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader if isinstance(dataloader, _Steps) else super().get_resumed_dataloader(dataloader, num_batches)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(dataloader, _Evaluation):
            return super().evaluation_loop(dataloader, *args, **kwargs)
        usual, self.gather_function = vars(self)["gather_function"], dataloader.gather
        try:
            return super().evaluation_loop(dataloader, *args, **kwargs)._replace(num_samples=dataloader.samples)
        finally:
            self.gather_function = usual


class _Batches:
    def __init__(self, loader: Loader) -> None:
        self._loader, self.dataset = loader, loader.dataset

    def __len__(self) -> int:
        return len(self._loader)


class _Steps(_Batches):
    """The Trainer counts out its epochs itself. Whatever it counts, these skip and repeat no row."""

    def __iter__(self) -> Iterator[Any]:
        return self._loader.steps()


class _Evaluation(_Batches):
    """Every row once. A rank that has run out goes through the steps with its last batch, which counts for nothing."""

    remainder = -1  # Accelerate reads this, and `end_of_dataloader`.

    def __init__(self, loader: Loader, accelerator: Any, batch_size: int) -> None:
        super().__init__(loader)
        self._accelerator, self._batch_size = accelerator, batch_size
        self._rows = self.samples = 0  # This rank's in this step; all ranks' so far.
        self.end_of_dataloader = False

    def __iter__(self) -> Iterator[Any]:
        self._accelerator.gradient_state._add_dataloader(self)
        try:
            for step, following in pairwise(chain(self._steps(), [None])):
                assert step
                (batch, self._rows), self.end_of_dataloader = step, following is None
                yield batch
        finally:
            self._accelerator.gradient_state._remove_dataloader(self)

    def _steps(self) -> Iterator[tuple[Any, int]]:
        batches, batch, self.samples = iter(self._loader), None, 0
        while True:
            new = next(batches, None)
            batch, rows = (batch, 0) if new is None else (new, need("transformers.trainer").find_batch_size(new) or 1)
            counts = self._from_all_ranks(-1 if batch is None else rows)
            if max(counts) <= 0:
                return
            if min(counts) < 0:
                raise UsageError(f"the evaluation has too few rows to give each of {len(counts)} ranks one")
            self.samples += sum(counts)
            yield batch, rows

    def _from_all_ranks(self, number: int) -> list[int]:
        return list(self._accelerator.gather(_torch.tensor([number], device=self._accelerator.device)).tolist())

    def gather(self, tensors: Any) -> Any:
        """Like `gather_for_metrics`, where ranks may have different numbers of rows."""

        def gathered(tensor: Any) -> Any:
            tensor = _torch.atleast_1d(tensor)
            if not self._rows or len(tensor) == self._batch_size:  # The loss comes repeated for a full batch.
                tensor = tensor[: self._rows]
            counts = self._from_all_ranks(len(tensor))
            padded = _torch.cat([tensor, tensor.new_zeros(max(counts) - len(tensor), *tensor.shape[1:])])
            parts = self._accelerator.gather(padded).chunk(len(counts))
            return _torch.cat([part[:count] for part, count in zip(parts, counts)])

        return _accelerate.recursively_apply(gathered, tensors)
