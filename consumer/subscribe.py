"""`fl.subscribe`: a loader on a broker's stream."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from feedline.consumer.fetcher import ServedFeed
from feedline.consumer.loader import Loader
from feedline.consumer.options import Options
from feedline.consumer.ranks import Ranks, launched_job
from feedline.protocol.address import broker_address, process_name
from feedline.protocol.errors import UsageError
from feedline.protocol.keys import key_path, random_id
from feedline.protocol.messages import ReaderHello
from feedline.protocol.stream import checked_name


def subscribe(stream: str, *, broker: str | None = None, job: str | None = None, **options: Any) -> Loader:
    """Read a stream. Jobs that read near each other share one production, and none can hold up another.

    The options are batch_size, tail, collate_fn, rank, world_size, start, to, device, prefetch and timeout.
    """
    stream, job = checked_name("stream", stream), None if job is None else checked_name("job", job)
    address, key, checked = broker_address(broker), key_path(), Options.of(options)

    def connect(ranks: Ranks) -> ServedFeed:
        name, join = job or (launched_job() if ranks.detected else None), checked.start == "current"
        if join and ranks.size > 1 and not name:
            raise UsageError('start="current" on several ranks needs job=, so that all of them join at the same row')
        together = ranks.size if ranks.detected else 0
        hello = ReaderHello(random_id(), process_name(), stream, name, ranks.rank, ranks.size, together, join)
        return ServedFeed(address, key, hello, checked.prefetch)

    return Loader(f"stream {stream!r}", checked, connect, ExitStack())
