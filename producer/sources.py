"""Where pipelines begin: indexed, arrays, sharded, and the ways to combine them."""

from __future__ import annotations

import builtins
import math
from collections.abc import Callable, Iterable, Sequence, Sized
from numbers import Integral, Real
from typing import Any

from feedline.producer import checks, rewrite
from feedline.producer.joined import Blend, ChainedRows, ChainedTasks, MixedRows, MixedTasks, ZippedRows, ZippedTasks
from feedline.producer.live import Endless
from feedline.producer.pipeline import Pipeline, checked_pipeline
from feedline.producer.rows import Arrays, Items, Rows, Sampled
from feedline.producer.steps import Taken
from feedline.producer.tasks import Shards, TorchShards
from feedline.protocol.errors import UsageError, whole_number
from feedline.protocol.limits import DEFAULT_PARALLEL, MAX_PARALLEL
from feedline.protocol.text import a_type
from feedline.protocol.tree import from_columns, holds_fields


def indexed(obj: Any, *, sampler: Iterable[int] | None = None) -> Pipeline:
    """Rows `obj[0]` to `obj[len(obj) - 1]`, or those that `sampler` yields in each epoch."""
    if checks.is_torch(obj, "IterableDataset"):
        raise UsageError(f"an IterableDataset can't be indexed. {checks.source_for(obj)}")
    if not checks.has_rows(obj):
        lacks_length = hasattr(type(obj), "__getitem__") and not isinstance(obj, str)
        way_out = "Give its class a __len__." if lacks_length else checks.source_for(obj)
        raise UsageError(f"indexed needs a data set with __len__ and __getitem__, not {a_type(obj)}. {way_out}")
    if hasattr(obj, "keys") and len(obj) and (0 not in obj.keys() or hasattr(obj, "columns")):  # noqa: SIM118
        raise UsageError(f"this {type(obj).__name__} has keys, not rows 0, 1, 2... If it holds columns, use fl.arrays.")
    node: Rows = Items(obj, whole_number("the data set's length", len(obj), 0))
    if sampler is not None:
        if not isinstance(sampler, Sized) or not isinstance(sampler, Iterable):
            raise UsageError(f"a sampler needs __len__ and __iter__, which {type(sampler).__name__} lacks")
        if checks.is_torch(sampler, "BatchSampler"):
            raise UsageError("sampler must yield single indices. Pass the BatchSampler's .sampler, and add .batch(n).")
        if checks.is_torch(sampler, "DistributedSampler") and getattr(sampler, "num_replicas", 1) > 1:
            raise UsageError(
                "a DistributedSampler would leave out the other ranks' rows, since loaders share an epoch among the "
                "ranks themselves. Use .shuffle(seed) in its place."
            )
        node = Sampled(sampler, len(sampler), inputs=(node,))
    return Pipeline(node)


def arrays(tree: Any) -> Pipeline:
    """The rows of equally long arrays, in any nesting. Vectorised: there is no Python call for each row."""
    return Pipeline(Arrays(from_columns(tree, holds_fields)))


def sharded(fn: Any, shards: Iterable[Any] | int, *, interleave: int = 4, parallel: int = DEFAULT_PARALLEL) -> Pipeline:
    """What `fn(shard)` yields for each shard. It must end, and give the same rows when run again.

    `parallel` tasks are open at a time, and each reads up to `interleave` shards in turn. `fn` may also be a torch
    IterableDataset, with a count for `shards`: it sees its shard through `get_worker_info()`.
    """
    if checks.is_torch(fn, "IterableDataset"):
        shards = whole_number("the count of shards for an IterableDataset", shards)
        fn = TorchShards(fn, shards)
    elif checks.has_rows(fn) and not callable(fn):
        raise UsageError(f"sharded needs a function of a shard, not {a_type(fn)}. {checks.source_for(fn)}")
    return _shards(fn, shards, interleave, parallel, blocks=False)


def live(fn: Callable[[], Iterable[Any]]) -> Pipeline:
    """What `fn()` yields, without end: every worker runs it with fresh seeds, and again whenever it returns."""
    return Pipeline(Endless(checks.function("live", fn), (0,), 1, 1))


def sharded_columns(
    fn: Callable[[Any], Iterable[Any]], shards: Iterable[Any], *, interleave: int = 4, parallel: int = DEFAULT_PARALLEL
) -> Pipeline:
    """Like `sharded`, but `fn` yields many rows at a time: a sample's nesting with an array or a list at each leaf."""
    return _shards(fn, shards, interleave, parallel, blocks=True)


def _shards(fn: Any, shards: Any, interleave: int, parallel: int, *, blocks: bool) -> Pipeline:
    if isinstance(shards, Integral):
        shards = range(whole_number("the count of shards", shards))
    if isinstance(shards, str | bytes | set | frozenset) or not isinstance(shards, Iterable):
        raise UsageError(
            f"shards must be a list or a count, not {type(shards).__name__}: every producer needs the same ones in "
            "the same order. For a pattern, use sorted(glob(pattern))."
        )
    if not (listed := tuple(shards)):
        raise UsageError("the list of shards is empty. If it came from a pattern, that matched no files.")
    settings = whole_number("interleave", interleave), whole_number("parallel", parallel, 1, MAX_PARALLEL)
    return Pipeline(Shards(checks.function("sharded", fn), listed, *settings, blocks))


def _inputs(step: str, pipelines: Sequence[Pipeline]) -> tuple[tuple[Any, ...], bool]:
    """The pipelines' nodes, and whether their rows are whole batches."""
    if not isinstance(pipelines, list | tuple):
        raise UsageError(f"{step} takes its pipelines in a list: fl.{step}([a, b], weights)")
    if not pipelines:
        raise UsageError(f"{step} needs one or more pipelines")
    if step != "mix" and len(pipelines) == 1 and isinstance(pipelines[0], list | tuple):
        raise UsageError(f"{step} takes its pipelines one by one, not in a list: fl.{step}(*pipelines)")
    opened = [checked_pipeline(f"{step}'s source number {n}", each).opened(step) for n, each in enumerate(pipelines)]
    if len({pipeline.whole for pipeline in opened}) > 1:
        raise UsageError(f"{step} can't join batches with single samples. Put batch after {step}.")
    return tuple(pipeline.node for pipeline in opened), opened[0].whole


def zip(*pipelines: Pipeline) -> Pipeline:
    """A tuple of one sample from each pipeline. They must be equally long, or sharded alike."""
    nodes, whole = _inputs("zip", pipelines)
    if all(isinstance(node, Rows) for node in nodes):
        if len({node.length for node in nodes}) > 1:
            lengths = [node.length for node in nodes]
            raise UsageError(f"zip needs equal lengths, not {lengths}. Cut the longer with .take({min(lengths)}).")
        return Pipeline(ZippedRows(inputs=nodes), whole=whole)
    # Shards that shared a task could make up for each other's lengths, or take turns of different sizes.
    unfit = any(isinstance(part, Rows | Taken) for node in nodes for part in node.walk())
    if not unfit:
        nodes = tuple(map(rewrite.one_shard_a_task, nodes))
    if unfit or len({node.phases for node in nodes}) > 1:
        raise UsageError(
            "zip pairs rows by position, so its sources must all be indexed, with no step that changes the number "
            "of rows, or all have the same number of shards and `parallel`, with no take. Put such steps after zip, "
            "or pair the rows in one generator."
        )
    return Pipeline(ZippedTasks(inputs=nodes), whole=whole)


def concat(*pipelines: Pipeline) -> Pipeline:
    """All rows of each pipeline, one pipeline after another."""
    nodes, whole = _inputs("concat", pipelines)
    if all(isinstance(node, Rows) for node in nodes):
        return Pipeline(ChainedRows(inputs=nodes), whole=whole)
    return Pipeline(ChainedTasks(inputs=tuple(map(rewrite.in_tasks, nodes))), whole=whole)


def mix(
    pipelines: Sequence[Pipeline], weights: Sequence[float] | None = None, *, size: int | None = None, seed: int = 0
) -> Pipeline:
    """Rows in proportion to `weights`: `size` of them, repeating sources as needed, or else until one ends."""
    nodes, whole = _inputs("mix", pipelines)
    shares = [1.0] * len(nodes) if weights is None else list(weights) if isinstance(weights, Iterable) else []
    valid = all(isinstance(share, Real) and 0 <= float(share) < math.inf for share in shares)
    if len(shares) != len(nodes) or not valid or not any(shares):
        raise UsageError(f"mix needs {len(nodes)} weights of 0 or more, not all 0, and got {weights!r}")
    size = None if size is None else whole_number("size", size, 0)
    for number, (node, share) in enumerate(builtins.zip(nodes, shares)):
        if share and not (node.length if isinstance(node, Rows) else node.count):
            raise UsageError(f"mix's source number {number} has no rows. Leave it out, or give it a weight of 0.")
    blend = Blend(tuple(float(share) for share in shares if share), whole_number("seed", seed, 0, 2**64 - 1))
    nodes = tuple(node for node, share in builtins.zip(nodes, shares) if share)
    if all(isinstance(node, Rows) for node in nodes):
        return Pipeline(MixedRows(blend, size, inputs=nodes), whole=whole)
    return Pipeline(MixedTasks(blend, size, inputs=tuple(map(rewrite.in_tasks, nodes))), whole=whole)
