"""The broker's decisions: a message and the time go in, and messages for peers come out.

It is a cache directory driven by demand. Readers say which rows they want, so late joins, resumes, slow jobs, lost
producers and a restarted broker are all one case, and nothing here needs to outlive the process.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from itertools import chain
from typing import Any

from feedline.broker import report, sizing
from feedline.broker.demand import Demand, answer_shortages, weigh
from feedline.broker.directory import Entry, Lane, Range, Stream, trim_spare
from feedline.broker.jobs import Jobs
from feedline.broker.monitor import Monitor
from feedline.broker.online.desk import Desk
from feedline.broker.peers import Pace, Peer, Producer, Reader
from feedline.protocol import messages as m
from feedline.protocol.address import is_loopback
from feedline.protocol.errors import ProtocolError
from feedline.protocol.gauges import Pulse, Spent
from feedline.protocol.limits import HEARTBEAT_S, MAX_ROWS, MAX_STREAMS
from feedline.protocol.order import LaneId, params_id
from feedline.protocol.plan import unrepeatable
from feedline.protocol.text import counted, plain

log = logging.getLogger("feedline")
FromProducer = m.Serving | m.Made | m.Short | m.Returned | m.Working
Gauge = Pulse | Spent
FromReader = m.Want | m.Begun | m.Seek | m.Witness
Incoming = m.ProducerHello | m.ReaderHello | m.StoreHello | m.AskStatus | m.Bye | FromProducer | FromReader | Gauge


class BrokerState:
    def __init__(self, welcome: m.ProducerWelcome, *, private: bool = False) -> None:
        self._welcome, self._private = welcome, private
        self.streams: dict[str, Stream] = {}
        self.producers: dict[int, Producer] = {}
        self.readers: dict[int, Reader] = {}
        self.jobs = Jobs()
        self.replaced: list[Peer] = []  # Sessions to end, because their peer has begun another.
        self._demand = Demand()
        self.monitor = Monitor(self.streams, self.producers, self.readers)
        self.online = Desk(self.readers, welcome.relay_gate)

    def handle(self, peer: Peer, message: m.Message, now: float) -> None:
        role = peer.role
        if isinstance(role, Reader) and role.live and isinstance(message, m.Want | m.Seek):
            role.live.handle(role, message)
        elif isinstance(role, Reader) and isinstance(message, m.Want):
            self._want(role, message, now)
        elif isinstance(role, Reader) and isinstance(message, m.Seek):
            pass  # Its stream has just gone. The next welcome asks again.
        elif isinstance(role, Producer) and role.streams and isinstance(message, FromProducer):
            self._from_producer(role, message, now)
        elif isinstance(role, Reader) and isinstance(message, m.Begun):
            self.jobs.begin(role, message)
        elif isinstance(role, Reader) and isinstance(message, m.Witness):
            for lane_id, end, name in message.ends:
                if role.stream and not role.stream.info.order.plain:
                    lane = role.stream.lane(lane_id)
                    lane.witness(role, end, name)
                    lane.touched_at = now
        elif isinstance(role, Reader) and isinstance(message, Pulse):
            self.monitor.pulse(role, message)
        elif isinstance(role, Producer) and isinstance(message, Spent):
            self.monitor.spent(message)
        elif role is None and isinstance(message, m.ProducerHello):
            self._replace(self.producers.get(message.holder), now)
            peer.role = self.producers[message.holder] = Producer(peer, message, now)
            self._admit(peer.role)
        elif role is None and isinstance(message, m.ReaderHello):
            self._replace(self.readers.get(message.reader), now)
            peer.role = self.readers[message.reader] = Reader(peer, message)
            self.jobs.add(peer.role)
            self._seat(peer.role)
        elif role is None and isinstance(message, m.StoreHello):
            self.online.invite(peer, message)
        elif isinstance(message, m.AskStatus):
            peer.send(m.Status(self.status()))
        else:
            raise ProtocolError(f"a {type(message).__name__} message is out of place")

    def status(self) -> dict[str, Any]:
        return self.online.add_to(report.status(self.monitor))

    def _replace(self, old: Producer | Reader | None, now: float) -> None:
        if old:
            self.replaced.append(old.peer)
            self.lost(old.peer, now, "reconnected")

    def lost(self, peer: Peer, now: float, why: str) -> None:
        """Losing a peer needs no recovery: forget what it had, and plan as usual."""
        role, peer.role = peer.role, None
        self.online.dismiss(peer)
        if isinstance(role, Reader):
            log.info("%s %s", report.reader_name(role), why)
            del self.readers[role.hello.reader]
            self.jobs.remove(role, now)
            self._unseat(role, now)
            if role.live:
                role.live.unseat(role, vanished=why != "left")
        elif isinstance(role, Producer):
            log.info("producer %s %s", plain(role.hello.name), why)
            del self.producers[role.hello.holder]
            for entry in [*role.leases.values(), *role.held]:
                entry.remove(now)
            for stream in role.streams:
                self._leave(stream, role, now)

    def plan(self, now: float) -> None:
        """After any number of messages."""
        for producer in self.producers.values():
            if producer.short:
                answer_shortages(producer, now)
        for stream in self.streams.values():
            if stream.measured:
                self._advise(stream)
        self._demand.plan(self.streams.values(), now)
        self.online.plan(now)

    def tick(self, now: float) -> None:
        for producer in list(self.producers.values()):
            if producer.streams:
                trim_spare(producer, now, producer.hello.arena_bytes)
                producer.cramped = False
            else:
                self._admit(producer)
        for stream in self.streams.values():
            stream.expire_lanes(now)
            weigh(stream)
            sizing.adapt_reach(stream)
        self.online.tick(now)
        for reader in self.readers.values():
            self._explain(reader)
        self.jobs.tick(now)
        self.monitor.tick(now)

    # Producers.

    def _admit(self, producer: Producer) -> None:
        hello = producer.hello
        for info in hello.streams:
            stream = self.streams.get(info.name)
            if stream and (difference := stream.info.difference(info)):
                # Those it differs from may be dead and not yet missed, so refuse only once one has spoken since.
                if any(other.peer.heard_at > producer.arrived_at for other in stream.producers):
                    others = ", ".join(other.hello.name for other in list(stream.producers)[:3])
                    reason = (
                        f"the stream {info.name!r} is already served by {others}, from another pipeline: {difference}"
                    )
                    self._refuse(producer, m.Refused("mismatch", f"{reason}. Stop those, or use another name."))
                return
        names = {info.name for info in hello.streams}
        if pushed := self.online.pushed_among(names):
            reason = f"writers push a stream {pushed!r}. Use another name, or delete that one with `feedline remove`."
            self._refuse(producer, m.Refused("mismatch", reason))
            return
        if not names or len(self.streams.keys() | names) > MAX_STREAMS:
            self._refuse(producer, m.Refused("error", f"a broker serves from 1 to {MAX_STREAMS} streams"))
            return
        for info in hello.streams:
            stream = self.streams.setdefault(info.name, Stream(info, self._private))
            stream.producers[producer] = None
            producer.streams[stream] = Pace()
        producer.peer.send(self._welcome)
        workers = counted(hello.workers, "worker")
        log.info("producer %s joined with %s for %s", plain(hello.name), workers, plain(sorted(names)))

    def _refuse(self, producer: Producer, refusal: m.Refused) -> None:
        log.warning("refused producer %s: %s", plain(producer.hello.name), plain(refusal.reason))
        producer.peer.send(refusal)
        producer.peer.role = None
        del self.producers[producer.hello.holder]

    def _leave(self, stream: Stream, producer: Producer, now: float) -> None:
        del stream.producers[producer]
        stream.measured = True
        for lane in stream.lanes.values():
            for row in [row for row, owner in lane.generators.items() if owner is producer]:
                lane.resume(row)
        for reader in list(stream.readers):
            reader.peer.send(m.HolderGone(producer.hello.holder))
            if not stream.producers:
                self._unseat(reader, now)
        self.online.producer_left(stream, producer)
        if not stream.producers:
            del self.streams[stream.info.name]

    def _from_producer(self, producer: Producer, message: FromProducer, now: float) -> None:
        if isinstance(message, m.Serving):
            self._serve(producer, message, now)
        elif isinstance(message, m.Made):
            self._made(producer, message, now)
        elif entry := producer.leases.get(message.lease):
            if isinstance(message, m.Short):
                producer.used_bytes += message.size - entry.size
                entry.size = message.size
                producer.short[entry], producer.running = None, set(message.running)
            elif isinstance(message, m.Working):
                entry.working = message
            else:
                entry.remove(now)

    def _stream_of(self, producer: Producer, name: str) -> Stream:
        stream = self.streams.get(name)
        if stream not in producer.streams or stream is None or producer.at is None:
            raise ProtocolError(f"this producer isn't serving a stream {name!r}")
        return stream

    def _serve(self, producer: Producer, serving: m.Serving, now: float) -> None:
        holder, name, seen = producer.hello.holder, producer.hello.name, producer.peer.host
        if serving.port:
            producer.at = m.HolderAt(
                holder, name, serving.host or ("" if is_loopback(seen) else seen), serving.port, holder
            )
        else:
            producer.at = m.HolderAt(holder, name, "", self._welcome.relay_port, self._welcome.relay_gate)
        for stream_name, lane_id, row in serving.generators:
            lane = self._stream_of(producer, stream_name).lane(lane_id)
            lane.suspend(row, producer)
            lane.touched_at = now
        for stream in producer.streams:
            stream.measured = True
            if serving.returning and not stream.info.order.plain and not stream.settles_at:
                stream.settles_at = now + 2 * HEARTBEAT_S * (not stream.rows_made)
            for reader in stream.readers:
                reader.peer.send(producer.at)
            self.online.producer_serves(stream, producer.at)
        for reader in self.readers.values():
            if reader.stream is None and reader.live is None:
                self._seat(reader)

    def _made(self, producer: Producer, made: m.Made, now: float) -> None:
        stream, chunk, extent = self._stream_of(producer, made.stream), made.chunk, made.chunk.extent
        if stream.info.live:
            if made.lease:
                self._measure(stream, producer, made)
            self.online.made(stream, producer, made)
            return
        lane, entry = stream.lane(chunk.lane), producer.leases.get(made.lease)
        if entry and (entry.lane is not lane or extent.start != entry.start or extent.stop > entry.reach):
            raise ProtocolError("a chunk doesn't match its lease")
        if chunk.place and chunk.place.holder != producer.hello.holder:
            raise ProtocolError("a chunk names another holder")
        if extent.marks and not lane.repeats(extent):
            self._disown(lane, chunk, now)
        if made.lease:
            self._measure(stream, producer, made)
        if not (stream.info.order.plain or extent.last or extent.failure) and made.lease:
            lane.suspend(extent.stop, producer)
        lane.touched_at = now
        for other in lane.overlapping(extent.start, extent.reach) if entry and extent.reach > entry.reach else ():
            if other is not entry:  # A failure just past the lease's rows.
                other.remove(now)
        if entry is None:  # Work from an earlier session.
            if lane.overlapping(extent.start, extent.reach):
                if chunk.place:
                    producer.peer.send(m.Drop(chunk.place.stamp))
                return
            entry = Entry(lane, extent.start, extent.reach, producer, 0)
            lane.add(entry)
        entry.fill(chunk, made.seconds, now)

    def _measure(self, stream: Stream, producer: Producer, made: m.Made) -> None:
        extent, place = made.chunk.extent, made.chunk.place
        rows = extent.stop - extent.start
        producer.rows_made += rows
        producer.busy_s += made.seconds
        sizing.choose_depth(producer, stream, made)
        stream.rows_made += rows
        self.monitor.made(stream, producer, made)
        stream.measured = True
        if place:
            producer.streams[stream].add(rows, made.seconds)
            row_bytes = place.size / rows
            stream.row_spread = max(min(0.25, abs(stream.row_bytes / row_bytes - 1)), 0.7 * stream.row_spread)
            stream.row_bytes = 0.5 * (row_bytes + stream.row_bytes) if rows < 8 and stream.row_bytes else row_bytes
        if extent.last and stream.info.order.phase_of(made.chunk.lane.task)[0].short:
            stream.short_task_rows = 0.25 * extent.stop + 0.75 * (stream.short_task_rows or extent.stop) or 0.5
        if extent.failure and extent.failure != stream.last_failure:  # Epochs that are made ahead meet it too.
            stream.last_failure = extent.failure
            log.warning(
                "stream %s: %s, in %s", *map(plain, (made.stream, extent.failure.summary, extent.failure.origin))
            )

    def _disown(self, lane: Lane, chunk: m.Chunk, now: float) -> None:
        """A generator gave other rows this time. A job that is part way through the first rows can't go on."""
        reason = str(unrepeatable(lane.id, chunk.name))
        log.warning("stream %s: %s", plain(lane.stream.info.name), plain(reason))
        for reader in filter(None, map(self.readers.get, lane.users)):
            if lane.stream.awaits(lane.id, MAX_ROWS, lane.stream.ranks_with(reader)):
                reader.peer.send(m.Refused("mismatch", reason))
        for entry in list(lane.entries):
            if entry.chunk:
                entry.remove(now)
        lane.making += 1
        lane.users.clear()
        lane.marks.clear()
        lane.repeats(chunk.extent)

    # Readers.

    def _seat(self, reader: Reader) -> None:
        hello = reader.hello
        stream = self.streams.get(hello.stream)
        if stream is None or stream.info.live or not any(producer.at for producer in stream.producers):
            self.online.seat(reader)
            self._explain(reader)
            return
        joins_at = self.jobs.joining_point(reader, stream, self.monitor.pulses) if hello.join else None
        reader.peer.send(m.ReaderWelcome(stream.info, joins_at))
        for producer in stream.producers:
            if producer.at:
                reader.peer.send(producer.at)
        reader.stream, reader.advice = stream, None
        stream.readers[reader] = None
        stream.jobs += 1 / hello.ranks
        stream.measured = True
        log.info("%s joined", report.reader_name(reader))

    def _unseat(self, reader: Reader, now: float) -> None:
        if stream := reader.stream:
            del stream.readers[reader]
            stream.hungry.pop(reader, None)
            stream.jobs -= 1 / reader.hello.ranks
            stream.measured = True
            self._set_ranges(reader, {}, now)
            reader.stream = reader.need = None

    def _want(self, reader: Reader, want: m.Want, now: float) -> None:
        stream = reader.stream
        if stream is None:
            return  # The stream has just lost its last producer. The next welcome asks again.
        order, before = stream.info.order, reader.cursor
        params = {params_id(text): text for text in (want.cursor.params, want.next_params)}
        tasks, most = order.tasks, order.length if order.plain and order.length is not None else 2**62
        if not all(lane.params in params and lane.task < tasks and a < b <= most for lane, a, b in want.ranges):
            raise ProtocolError("a reader wants rows that its stream doesn't have")
        if before and before.epoch == want.cursor.epoch:
            stream.rows_read += max(0, want.cursor.row - before.row) / reader.hello.ranks
        reader.cursor, reader.params, reader.need = want.cursor, params, want.need
        ranges: dict[LaneId, Range] = {}
        for place, (lane_id, start, stop) in enumerate(want.ranges):
            wish = reader.ranges.pop(lane_id, None) or ranges.get(lane_id)
            if wish is None:
                wish = Range(reader, stream.lane(lane_id))
                wish.lane.ranges[wish] = None
            if start != wish.start or stop != wish.stop:
                wish.move(start, stop, now)
            ranges[lane_id], wish.place = wish, place
        self._set_ranges(reader, ranges, now)
        stream.hungry[reader] = None

    @staticmethod
    def _set_ranges(reader: Reader, ranges: dict[LaneId, Range], now: float) -> None:
        """Those that it keeps have been taken out of `reader.ranges`."""
        for wish in reader.ranges.values():
            wish.move(0, 0, now)
            reader.lacking.pop(wish, None)
            del wish.lane.ranges[wish]
            wish.lane.touched_at = now
        reader.ranges = ranges

    def _advise(self, stream: Stream) -> None:
        stream.measured = False
        advice, old = sizing.advise(stream), stream.advice
        pairs = (advice.ahead, old.ahead), (advice.short_task_rows, old.short_task_rows)
        if any(abs(new - told) > told / 5 for new, told in pairs):
            stream.advice = advice
        for reader in stream.readers:
            if reader.advice is not stream.advice:
                reader.advice = stream.advice
                reader.peer.send(stream.advice)

    @property
    def _names(self) -> Iterable[str]:
        return chain(self.streams, self.online.streams)

    def _explain(self, reader: Reader) -> None:
        waiting = reader.live.why_waiting(reader) if reader.live else report.why_waiting(reader, self._names)
        if waiting and waiting != reader.waiting:
            reader.peer.send(waiting)
        reader.waiting = waiting
