"""A block's rows, as the pieces that lie in one chunk each."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Container
from dataclasses import dataclass, field

from feedline.protocol import messages as m
from feedline.protocol.errors import ProtocolError
from feedline.protocol.gather import Gather
from feedline.protocol.order import LaneId
from feedline.protocol.plan import Block, Span, within_chunk
from feedline.protocol.table import Selection, Table


@dataclass(eq=False)
class Filling:
    """A block whose rows are being fetched."""

    block: Block
    gather: Gather
    waiting: list[Span]
    flying: dict[Piece, None] = field(default_factory=dict)

    def launch(self, chunks: dict[LaneId, list[m.Chunk]], holders: Container[int]) -> list[Piece]:
        """The waiting rows that can be fetched now. Each lane's `chunks` are in order."""
        spans, self.waiting = self.waiting, []
        pieces = [piece for span in spans for piece in self._split(span, chunks.get(span.lane, []), holders)]
        self.flying.update(dict.fromkeys(pieces))
        return pieces

    def _split(self, span: Span, chunks: list[m.Chunk], holders: Container[int]) -> list[Piece]:
        pieces, done = [], 0
        for chunk in chunks[max(0, bisect_right(chunks, span.rows[0], key=start_of) - 1) :]:
            if chunk.extent.start > span.rows[-1]:
                break
            before, rows = within_chunk(span.rows, chunk.extent)
            if len(rows) and chunk.place and chunk.place.holder in holders:
                if before > done:
                    self.waiting.append(Span(span.lane, span.rows[done:before], span.at + done))
                done = before + len(rows)
                part = Span(span.lane, span.rows[before:done], span.at + before)
                pieces.append(Piece(self, part, chunk, chunk.place, rows))
        if done < len(span.rows):
            self.waiting.append(Span(span.lane, span.rows[done:], span.at + done))
        return pieces


@dataclass(eq=False, slots=True)
class Piece:
    """The part of a span that lies in one chunk."""

    filling: Filling
    span: Span
    chunk: m.Chunk
    place: m.Place
    rows: Selection  # Counted from the chunk's start.

    @property
    def wanted(self) -> bool:
        return self in self.filling.flying

    def copy_from(self, chunk: Table) -> Table:
        if chunk.rows != self.chunk.extent.stop - self.chunk.extent.start:
            raise ProtocolError("a chunk doesn't have the rows that were announced")
        return self.filling.gather.copy(self.span.at, chunk, self.rows)


def start_of(chunk: m.Chunk) -> int:
    return chunk.extent.start
