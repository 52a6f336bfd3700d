"""What goes wrong. Each fault does its harm at once, and returns what undoes it, if anything."""

from feedline.protocol.limits import SPARE_S

from .jobs import Rank
from .network import Peer
from .producers import Producer


def _any(world, kind):
    return world.pick(*world.living(kind) or [None])


def _kill(world, process):
    if process is None or not process.alive:
        return None
    if isinstance(process, Peer) and world.chance(0.3):
        process.leave()
    else:
        process.kill()
        process.closed = world.chance(0.5)
    return process.successor


def kill_the_broker(world):
    return _kill(world, world.broker)


def kill_a_producer(world):
    producer = _any(world, Producer)
    return None if producer is None or producer.name == "impostor" else _kill(world, producer)


def kill_a_rank(world):
    """Only where ranks are passed by hand. A launcher restarts all of them."""
    rank = _any(world, Rank)
    return _kill(world, rank) if rank and rank.saved.cursor and not rank.job.together else None


def kill_a_worker(world):
    if producer := _any(world, Producer):
        # Enough deaths on one row are an error by design.
        innocent = world.seen["kill_a_worker"] > 2 or any(stream.poison for stream in producer.streams.values())
        number = world.rng.randrange(len(producer.workers))
        producer.after(0, lambda: producer.workers[number].die(blame=int(not innocent)))


def restart_a_job(world):
    """From one rank's saved state."""
    rank = _any(world, Rank)
    if rank is None or not all(other.alive for other in rank.job.ranks):
        return None
    for other in rank.job.ranks:
        _kill(world, other)
    return lambda: rank.job.start(rank.saved)


def freeze(world):
    if process := _any(world, object):
        process.freeze()
        return process.thaw
    return None


def cut_one_way(world):
    if len(world.processes) < 2:
        return None
    ends = [process.name for process in world.rng.sample(world.processes, 2)]
    link = tuple(ends) if world.chance(0.3) else world.pick((ends[0], "broker"), ("broker", ends[0]))
    world.network.cuts[link] += 1
    return lambda: world.network.cuts.subtract([link])


def storm(world):
    def calm():
        world.network.storms -= 1

    world.network.storms += 1
    return calm


def jump_a_clock(world):
    if process := _any(world, object):
        process.clock_error_s += world.pick(2, 4, SPARE_S + 1)


def drop_a_session(world):
    """As when a frame finds its queue full."""
    if peer := _any(world, Peer):
        peer.after(0, lambda: peer.caller.restart(peer.now))


def impostor(world):
    """A producer of the same streams from edited code. It wins if it finds no other."""
    producer = _any(world, Producer)
    return producer and producer.successor(edition=1, name="impostor").kill


FAULTS = [
    *(kill_the_broker, kill_a_producer, kill_a_worker, restart_a_job, freeze, storm, drop_a_session) * 2,
    *(kill_a_rank, cut_one_way, jump_a_clock, impostor),
]
