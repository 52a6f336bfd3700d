"""A block's rows as what the user's loop gets: batches, single samples, or a collate_fn's results."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

from feedline.protocol.batch import RowsDisagree, batches, default_convert
from feedline.protocol.errors import ShapeError
from feedline.protocol.plan import Block
from feedline.protocol.tensors import torch_converter
from feedline.protocol.tree import Convert, converted, samples
from feedline.protocol.values import Sample, holds_tensor

log = logging.getLogger("feedline")


@dataclass(frozen=True)
class Unpacker:
    stream: str
    batched: bool
    pad: Any = None
    convert: Convert | None = None
    collate_fn: Callable[[list[Sample]], Any] | None = None

    def items(self, block: Block, first: int = 0, *, share: bool = True) -> Iterator[Any]:
        """An item for each of this rank's steps from `first` on. With `share` they may be views of the block.

        Without it, only the first is sure to come.
        """
        table, bounds = block.table, block.bounds[first:]
        if len(bounds) < 2:
            return iter(())
        if not (share or first) and block.first_step:
            table, bounds, share, block.first_step = block.first_step, bounds[:2], True, None
        if self.batched and not self.collate_fn:
            return batches(table, bounds, self.pad, self.convert, share=share)
        rest = table.select(range(bounds[0], bounds[-1]))
        if not (self.collate_fn or self.convert) and "any" in table.form.leaves():  # Each row decides for itself.
            return (converted(row, torch_converter()) if holds_tensor(row) else row for row in samples(rest))
        if not self.collate_fn:
            return samples(rest, self.convert or default_convert(table))
        rows, collate, convert = samples(rest), self.collate_fn, self.convert
        collated = (collate(list(islice(rows, stop - start))) for start, stop in pairwise(bounds))
        return (converted(item, convert) for item in collated) if convert else collated

    def explain(self, error: RowsDisagree, block: Block) -> ShapeError:
        where = f"row {block.epoch_row(error.row)} of epoch {block.start.epoch}"
        return ShapeError(f"{self.stream} {error.about(where)}")

    def report_losses(self, block: Block) -> None:
        for skip in block.skips:
            more = f" and {skip.count - 1} more" if skip.count > 1 else ""
            log.warning("%s skipped %r%s: %r", self.stream, skip.first.origin, more, skip.first.summary)
        if block.passed_over:
            log.warning(
                "%s resumed with %d rows left in epoch %d, too few for %d ranks, and goes on to the next epoch",
                *(self.stream, block.passed_over, block.start.epoch, block.cut.ranks),
            )
