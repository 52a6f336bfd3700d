"""Steps that reach back into the graph before them, and their refusals where that has no meaning."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from feedline.producer import stacking, steps
from feedline.producer.column_steps import BufferShuffle, MapColumns
from feedline.producer.context import derive
from feedline.producer.joined import ChainedTasks, MixedRows, MixedTasks, Routed, ZippedTasks
from feedline.producer.node import Node
from feedline.producer.permutation import permute
from feedline.producer.reader import Reader
from feedline.producer.rows import ColumnMapped, Items, Reordered, Rows, Sampled, Shuffled, Sliced
from feedline.producer.tasks import Guard, Ranges, Shards, Tasks
from feedline.protocol.errors import UsageError
from feedline.protocol.limits import STATEFUL_TASK_ROWS

log = logging.getLogger("feedline")


def _has(node: Node, *kinds: type) -> bool:
    return any(isinstance(part, kinds) for part in node.walk())


def _at_sources(node: Tasks, change: Callable[[Any], Tasks]) -> Tasks:
    """A copy with `change` applied to each Ranges and Shards, but for those whose rows a `take` has picked."""
    if isinstance(node, Ranges | Shards):
        return change(node)
    if isinstance(node, steps.Taken):
        return node
    return replace(node, inputs=tuple(_at_sources(source, change) for source in node.inputs))


def in_tasks(node: Rows | Tasks) -> Tasks:
    return Ranges(inputs=(node,)) if isinstance(node, Rows) else node


def in_long_tasks(node: Rows | Tasks, rows: int = STATEFUL_TASK_ROWS) -> Tasks:
    def lengthen(source: Tasks) -> Tasks:
        return replace(source, task_rows=max(rows, source.task_rows)) if isinstance(source, Ranges) else source

    return _at_sources(in_tasks(node), lengthen)


def for_whole_batches(node: Rows | Tasks, size: int) -> Tasks:
    """A batch made within a task holds only that task's shards, so each task gets its full number of them."""
    longer = in_long_tasks(node, -(-STATEFUL_TASK_ROWS // size) * size)
    return _at_sources(longer, lambda source: replace(source, spread=False) if isinstance(source, Shards) else source)


def one_shard_a_task(node: Tasks) -> Tasks:
    return _at_sources(node, lambda source: replace(source, interleave=1) if isinstance(source, Shards) else source)


def consecutive(node: Tasks) -> Tasks:
    """Ready for windows. Indexed rows become one task, so that no window is lost between two."""
    if _has(node, BufferShuffle, MixedTasks, steps.Taken):
        raise UsageError(
            "window needs each shard's samples in order, and a shuffle buffer, mix or take has blended the shards. "
            "Put window before that step."
        )
    if _has(node, steps.Apply, ZippedTasks):  # Nothing tells which shard its samples come from.
        node = one_shard_a_task(node)
    return _at_sources(node, lambda s: replace(s, task_rows=max(1, s.inputs[0].length)) if isinstance(s, Ranges) else s)


def shuffled(node: Rows | Tasks, seed: int, buffer: int | None) -> Rows | Tasks:
    if isinstance(node, Rows):
        return Shuffled(seed, inputs=(node,))

    def reordered(part: Tasks) -> Tasks:
        if isinstance(part, Shards):
            return replace(part, seed=seed)
        if isinstance(part, Ranges):
            return replace(part, inputs=(Shuffled(seed, inputs=part.inputs),))
        if _rests_on_order(part):
            if buffer is None:
                raise UsageError(
                    "shuffle can't reorder the rows that window, apply or take has read. "
                    "Give it buffer=, or put it first."
                )
            return ChainedTasks(seed, inputs=(part,)) if part.count > 1 else part
        part = replace(part, inputs=tuple(map(reordered, part.inputs)))
        return replace(part, seed=seed) if isinstance(part, ChainedTasks) else part

    buffer = buffer or max((part.buffer or 0 for part in node.walk() if isinstance(part, Shards)), default=0) or None
    node = reordered(node)
    shards = sum(len(part.shards) for part in node.walk() if isinstance(part, Shards))
    if buffer is None and shards == 1 and not _has(node, Ranges):
        log.warning(
            "shuffle changes nothing here: it only reorders shards, and there is one. Give it buffer=10_000, say."
        )
    if buffer is None or not _has(node, Shards, steps.FlatMap, steps.Apply, stacking.Stacking, steps.Taken):
        return node
    return BufferShuffle(buffer, seed, inputs=(node,))


def _rests_on_order(node: Node) -> bool:
    """Whether this step would give other rows if those before it were shuffled or split."""
    return isinstance(node, steps.Taken) or (
        isinstance(node, stacking.Window | steps.Apply) and _has(node, Ranges, steps.Taken)
    )


def part(node: Rows | Tasks, start: float, stop: float, seed: int) -> Rows | Tasks:
    """The rows, or the shards, between two fractions of one fixed permutation."""
    unstable = _has(node, Shuffled, Sampled, MixedRows, MixedTasks, BufferShuffle)
    if unstable or any(getattr(p, "seed", None) is not None for p in node.walk() if isinstance(p, Shards)):
        raise UsageError(
            "split can't follow shuffle, mix or a sampler: rows would move between the parts from one epoch to the "
            "next. Split first, then shuffle each part."
        )
    if isinstance(node, Rows):
        return Sliced(round(start * node.length), round(stop * node.length), seed, inputs=(node,))
    if any(map(_rests_on_order, node.walk())):
        raise UsageError("split can't take apart the rows that window, apply or take has read. Split first.")

    def cut(source: Tasks) -> Tasks:
        if not isinstance(source, Shards):
            return replace(source, inputs=(part(source.inputs[0], start, stop, seed),))
        total = len(source.shards)
        chosen = permute(np.arange(round(start * total), round(stop * total)), total, derive("split", seed))
        if not len(chosen):
            raise UsageError(
                f"split gives each part whole shards, and {stop - start:.3g} of {total} shards is none. "
                "Use more shards, or filter on something that each row holds, such as its id."
            )
        return replace(source, shards=tuple(source.shards[index] for index in sorted(chosen.tolist())))

    return _at_sources(node, cut)


def guarded(node: Rows | Tasks, guard: Guard) -> Tasks:
    if _has(node, ZippedTasks):
        raise UsageError(
            "skip_errors can't follow a zip of sharded sources: skipping on one side would shift the other. "
            "Pair the rows in one generator."
        )
    if _has(node, steps.Apply, stacking.Stacking, MapColumns, ColumnMapped):
        raise UsageError(
            "skip_errors can't follow apply or map_batches, nor windows or whole batches made within tasks: an error "
            "there has no one sample to leave out. Put skip_errors before that step."
        )
    return in_tasks(node).rewritten(lambda p: replace(p, guard=guard) if getattr(p, "guard", guard) is None else p)


def feeding(node: Rows, fn: Callable[..., Any], field: Any) -> Rows:
    """Let a reader know the first function that will see its samples."""
    if isinstance(node, Reordered | Routed):
        return replace(node, inputs=tuple(feeding(source, fn, field) for source in node.inputs))
    if isinstance(node, Items) and isinstance(node.items, Reader):
        return replace(node, items=node.items.feeding(fn, field))
    return node


def known_length(node: Tasks) -> int | None:
    if isinstance(node, steps.Map | MapColumns | BufferShuffle) and not getattr(node, "guard", None):
        return known_length(node.source)
    if isinstance(node, steps.Taken):
        length = known_length(node.source)
        return None if length is None else min(length, node.rows)
    return node.size if isinstance(node, MixedTasks) else None
