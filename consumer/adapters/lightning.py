"""Passes for Lightning, which reads one batch ahead when it knows no length."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

from feedline.consumer.adapters.callers import calling_method
from feedline.consumer.passes import Pass, Passes

if TYPE_CHECKING:
    from feedline.consumer.loader import Loader

_PACKAGES = ("lightning", "pytorch_lightning")


def pass_for_the_caller(loader: Loader, passes: Passes) -> Pass:
    fetcher = calling_method(_PACKAGES, "_PrefetchDataFetcher")
    if fetcher is None:
        return Pass(passes)
    if (fit := calling_method(_PACKAGES, "_FitLoop")) and fit.f_code.co_name == "setup_data":
        _finish_resuming(loader, fit.f_locals["self"])
    return _ReadAheadPass(passes, fetcher.f_locals["self"])


def _finish_resuming(loader: Loader, fit_loop: Any) -> None:
    """From an epoch's end, Lightning loads no loader's state, and reads ahead before it calls set_epoch."""
    stateful = [each for each in fit_loop._combined_loader.flattened if hasattr(each, "load_state_dict")]
    for each, state in zip(stateful, fit_loop._combined_loader_states_to_load):
        if each is loader and fit_loop.is_resuming:  # It still has the states when it later reloads its loaders.
            loader.load_state_dict(state)
    if (epoch := fit_loop.epoch_progress.current.processed) > loader.epoch:
        loader.set_epoch(epoch)


class _ReadAheadPass(Pass):
    def __init__(self, passes: Passes, fetcher: Any) -> None:
        super().__init__(passes)
        self._fetcher = weakref.proxy(fetcher)  # It learns the length only after `iter`.

    def __next__(self) -> Any:
        if self._fetcher.length is not None:
            return super().__next__()
        before = self._passes.state_now()
        batch = super().__next__()
        self._passes.trained_up_to = before
        return batch
