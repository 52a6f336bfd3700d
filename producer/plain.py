"""`for batch in pipeline`: epoch 0, for one reader, once. Rows go in order straight into their batches.

Nobody can resume it or make a row again, so it takes no digests, and nothing is held for each lane.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator

from feedline.producer.board import Board
from feedline.producer.local import LOCAL_BYTES, local_blocks, make_here, maker_for, viewable
from feedline.producer.maker import Maker, Request
from feedline.producer.rows import Rows
from feedline.producer.running import TaskMaker
from feedline.producer.tasks import Tasks
from feedline.producer.turns import TurnMaker
from feedline.protocol.buffers import BufferPool
from feedline.protocol.cut import Cut
from feedline.protocol.limits import CHUNK_BYTES, MAX_CHUNK_ROWS
from feedline.protocol.order import NO_PARAMS, Cursor, LaneId, Order, Phase, Skip, Walk
from feedline.protocol.plan import Block, Planner
from feedline.protocol.table import Table
from feedline.protocol.tree import concat

_BLOCK_OBJECTS = 4096  # Rows that are Python objects leave the cache sooner than their bytes say.
_LANE = LaneId(0, 0, 0)


def first_epoch(node: Rows | Tasks, order: Order, cut: Cut) -> Iterator[Block]:
    """Its blocks, and then its error if it has one."""
    maker, blocks = _making(node, order, cut)
    try:
        for block in blocks:
            error, last = block.error, block.last
            yield block
            del block  # So that its memory can hold the next.
            if error:
                raise error
            if last:
                return
    finally:
        maker.forget(None)  # After a `break`, generators close their files now.


def _making(node: Rows | Tasks, order: Order, cut: Cut) -> tuple[Maker, Iterator[Block]]:
    maker, most_rows = maker_for(node, Board()), MAX_CHUNK_ROWS if node.columnar else _BLOCK_OBJECTS
    if isinstance(maker, TaskMaker):
        maker.checked = False
        # Tables are gathered faster than rows. And errors skipped at a lane's end count before the next lane's turn.
        if node.columnar or (maker.guard_numbers and any(phase.parallel > 1 for phase in order.phases)):
            return maker, local_blocks(maker, Planner(order, cut, Cursor(), NO_PARAMS))
        maker = TurnMaker(maker, order)
    maker.packer.local = True
    return maker, _blocks_of_one_lane(maker, Order((Phase(1, 1),), limit=order.limit), cut, most_rows)


def _blocks_of_one_lane(maker: Maker, order: Order, cut: Cut, most_rows: int) -> Iterator[Block]:
    walk, pool, size = Walk(order, Cursor()), BufferPool(), cut.batch
    tables: list[Table] = []  # Made, and not yet in a block.
    skips: list[Skip] = []
    handed, steps, row_bytes = 0, 1, 0.0
    while True:
        rows = min(handed + steps * size, sys.maxsize if order.limit is None else order.limit) - walk.row
        if rows:
            request = Request(_LANE, NO_PARAMS, walk.row, rows, max(CHUNK_BYTES, int(2 * size * row_bytes)), pool.empty)
            extent, table, by_time = make_here(maker, request)
            if table.rows:
                row_bytes = max(1, table.nbytes / table.rows)
                steps = max(1, round(min(by_time, LOCAL_BYTES / row_bytes, 8 * rows, most_rows) / size))
            walk.advance(rows + 1, {0: extent})
            skips += walk.skips
            tables.append(viewable(table.select(range(walk.row - extent.start)), fills_its_buffers=table.rows == rows))
            del table
        last, made = walk.ended and not walk.failure, walk.row - handed
        if made >= size or last or walk.failure:
            whole, tail = cut.steps(made)
            step_rows = [size] * whole + (tail if last else [])
            bounds = [*range(0, sum(step_rows), size), sum(step_rows)]
            block = Block(order, cut, Cursor(row=handed), {}, step_rows, bounds=bounds, last=last, skips=skips)
            block.table, block.error = concat(tables, pool.empty), walk.failure.error() if walk.failure else None
            tables = [block.table.select(range(bounds[-1], made))] if bounds[-1] < made else []
            handed, skips = handed + bounds[-1], []
            yield block
            del block
