"""`fl.load`: a loader on a private broker and producer."""

from __future__ import annotations

import logging
import sys
from contextlib import ExitStack, closing
from typing import Any, cast

from feedline.consumer.feed import Feed
from feedline.consumer.fetcher import ServedFeed
from feedline.consumer.loader import Loader
from feedline.consumer.options import Options
from feedline.consumer.ranks import Ranks, ranks_expected
from feedline.in_process import InProcessFeed
from feedline.meeting import Meeting, RollCall
from feedline.private_cluster import PrivateCluster
from feedline.producer.pipeline import Pipeline, checked_pipeline
from feedline.producer.worker import PRIVATE_STREAM
from feedline.protocol.address import LOCAL, Address, bound_address, listen, process_name
from feedline.protocol.errors import whole_number
from feedline.protocol.keys import Key, random_id
from feedline.protocol.messages import ReaderHello

log = logging.getLogger("feedline")


def load(pipeline: Pipeline, *, workers: int | None = None, **options: Any) -> Loader:
    """Read a pipeline with worker processes of its own: one for each core by default. With 0 it runs in this process.

    Under a launcher, the ranks of one host share those workers. The options are those of `subscribe`.
    """
    checked_pipeline("load's argument", pipeline)
    checked, count = Options.of(options), None if workers is None else whole_number("workers", workers, 0, 4096)
    with ExitStack() as owned:
        service = owned.enter_context(closing(_Service(pipeline, count, checked)))
        may_share = checked.rank is None and checked.world_size is None and ranks_expected()
        if count != 0 and not may_share:
            service.start_alone()  # Now, so that workers start while the model is built.
        return Loader("the pipeline", checked, service.connect, owned.pop_all())


class _Service:
    """What one loader needs beside its feed: a cluster of its own, a place at a meeting, both or neither."""

    def __init__(self, pipeline: Pipeline, workers: int | None, options: Options) -> None:
        self._pipeline, self._workers, self._options = pipeline, workers, options
        self._owned = ExitStack()
        self._cluster: PrivateCluster | None = None

    def start_alone(self) -> PrivateCluster:
        if self._cluster is None:
            self._listener, self._key = self._owned.enter_context(listen(Address(LOCAL, 0))), Key()
            self._cluster = PrivateCluster(self._pipeline, self._workers, self._listener, self._key)
            self._owned.callback(self._cluster.close)
        return self._cluster

    def connect(self, ranks: Ranks) -> Feed:
        if not ranks.detected or sys.platform != "linux":
            return self._feed_alone(ranks)
        self.close()  # A cluster that was started before the ranks were known.
        meeting = Meeting(self._pipeline.info(PRIVATE_STREAM), ranks, self._options.timeout)
        self._owned.callback(meeting.close)
        if not meeting.same_pipeline:
            log.warning(
                "rank %d has loaded another pipeline than a rank beside it, so they can't share workers. Each reads "
                "its share of its own rows: for exact epochs, keep the rank out of the pipeline's data and seeds.",
                ranks.rank,
            )
        feed = self._feed_shared(ranks, meeting) if meeting.same_pipeline and self._workers != 0 else None
        return cast(Feed, RollCall(feed or self._feed_alone(ranks), meeting))

    def _feed_alone(self, ranks: Ranks) -> Feed:
        if self._workers == 0:
            return InProcessFeed(self._pipeline)
        cluster = self.start_alone()
        feed = self._served(ranks, bound_address(self._listener), self._key)
        cluster.on_failure(feed.fail)
        return feed

    def _feed_shared(self, ranks: Ranks, meeting: Meeting) -> Feed:
        feed = self._served(ranks, bound_address(meeting.listener), meeting.key)
        meeting.offer(lambda: PrivateCluster(self._pipeline, self._workers, meeting.listener, meeting.key), feed.fail)
        return feed

    def _served(self, ranks: Ranks, address: Address, key: Key) -> ServedFeed:
        job = "launched" if ranks.detected else None
        hello = ReaderHello(random_id(), process_name(), PRIVATE_STREAM, job, ranks.rank, ranks.size)
        return ServedFeed(address, key, hello, self._options.prefetch)

    def close(self) -> None:
        self._cluster = None
        self._owned.close()
