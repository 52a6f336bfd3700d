"""What must hold of the state machines after every round. Each is worked out afresh from the plain facts."""

from dataclasses import replace

from feedline.protocol.chunk import aligned
from feedline.protocol.limits import LEASES_PER_WORKER, MOST_LEASES_PER_WORKER


def directory_is_sound(state):
    entries = 0
    for stream in state.streams.values():
        assert stream.producers, "a stream outlives its producers"
        for lane in stream.lanes.values():
            reach = 0
            for entry, start in zip(lane.entries, lane.starts, strict=True):
                assert reach <= start == entry.start < entry.reach, "chunks of a lane overlap"
                reach, entries = entry.reach, entries + 1
                wanted_by = {wish for wish in lane.ranges if wish.start < reach and start < wish.stop}
                assert entry.wanted_by.keys() == wanted_by, "a chunk doesn't know who wants it"
                assert (entry.spare_since is not None) == (entry.chunk is not None and not wanted_by)
    for producer in state.producers.values():
        entries -= len(producer.leases) + len(producer.held)
        used = sum([entry.size for entry in (*producer.leases.values(), *producer.held)])
        assert producer.used_bytes == used, "a producer's bytes are miscounted"
        short = any(phase.short for stream in producer.streams for phase in stream.info.order.phases)
        most_leases = (
            2
            * (MOST_LEASES_PER_WORKER if short else LEASES_PER_WORKER)
            * producer.hello.workers
            * len(producer.streams)
        )
        assert len(producer.leases) <= most_leases, "leases pile up"
    assert not entries, "the directory and the producers disagree"


def no_gap_is_overlooked(state):
    for reader in state.readers.values():
        assert reader.lacking.keys() <= set(reader.ranges.values()), "a range is remembered"
        for wish in reader.ranges.values():
            if (gap := replace(wish, covered=wish.start).first_gap()) is not None:
                assert gap == replace(wish).first_gap(), "a range has passed over a gap"
                assert wish in reader.lacking and reader in reader.stream.hungry, "a gap is overlooked"


def no_worker_idles_while_a_trainer_waits(state):
    for reader in state.readers.values():
        need, stream = reader.need, reader.stream
        if need and need[0] in reader.ranges and not reader.ranges[need[0]].lane.at(need[1]) and not stream.settles_at:
            idle = [
                producer.at and not producer.leases and not any(entry.pinned for entry in producer.held)
                for producer in stream.producers
            ]
            # A generator's next rows wait for the producer that has it.
            assert not (any if stream.info.order.plain else all)(idle), f"workers idle while a trainer waits for {need}"


def arena_adds_up(host):
    runs = [(made.chunk.place.offset, made.chunk.place.size) for made in host.held.values()]
    runs += [(job.offset, job.size) for worker in host.workers for job in worker.jobs if job.offset is not None]
    runs += [(start, stop - start) for start, stop in host.space.free]
    end = 0
    for offset, size in sorted(runs):
        assert offset == end, "bytes of the arena are lost, or have two owners"
        end += aligned(size)
    assert end == host.space.size, "bytes of the arena are lost"


OF_THE_BROKER = [directory_is_sound, no_gap_is_overlooked, no_worker_idles_while_a_trainer_waits]
OF_A_HOST = [arena_adds_up]


def broker_is_idle(state):
    assert not state.readers and not len(state.jobs), "the broker remembers a job that has gone"
    assert not any(stream.lanes or stream.hungry for stream in state.streams.values()), "the broker keeps a lane"
    for producer in state.producers.values():
        assert not (producer.used_bytes or producer.spare_bytes or producer.generators or producer.short)


def host_is_idle(host):
    assert not (host.held or host.queue or host.generators), "a producer keeps what no job wants"
    assert not any(worker.jobs or worker.generators for worker in host.workers), "a worker is still busy"


def broker_is_empty(switchboard):
    state = switchboard.state
    assert not (switchboard.lines or state.streams or state.producers or state.readers), "a peer is remembered"
