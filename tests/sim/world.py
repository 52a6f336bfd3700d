"""Simulated time, and processes that can be frozen and killed."""

import heapq
import random
from collections import Counter, deque
from itertools import count


class World:
    """Runs events in order of time. All that happens follows from the seed."""

    def __init__(self, seed):
        self.seed = seed
        self.rng = random.Random(seed)
        self.now = 0.0
        self.tick_s = 1.0
        self.processes = []  # The living.
        self.broker = self.network = None
        self.faults = []  # Those so far, by name.
        self.seen = Counter()  # Faults, and other things of note, by name.
        self.made = Counter()  # How often each row has been made.
        self.arenas = {}  # By holder. One outlives its producer, as a mapping does.
        self.history = deque(maxlen=40)
        self._events, self._numbers = [], count()
        self._stirred = {}

    def pick(self, *choices):
        return choices[int(self.rng.random() * len(choices))]

    def chance(self, probability):
        return self.rng.random() < probability

    def new_id(self):
        return self.rng.getrandbits(60) or 1

    def living(self, kind):
        return [process for process in self.processes if isinstance(process, kind)]

    def note(self, *what):
        self.history.append((self.now, *what))

    def after(self, delay_s, action, *arguments, process=None):
        """Times are whole milliseconds, so that events often coincide."""
        heapq.heappush(self._events, (round(self.now + delay_s, 3), next(self._numbers), process, action, arguments))

    def run_until(self, condition):
        events, stirred = self._events, self._stirred
        while not condition():
            self.now = now = events[0][0]
            while events and events[0][0] == now:
                _, _, process, action, arguments = heapq.heappop(events)
                if process is None:
                    action(*arguments)
                elif process.frozen_at is not None:
                    process.backlog.append((action, arguments))
                elif process.alive:
                    action(*arguments)
                    stirred[process] = None
            for process in stirred:
                if process.awake:
                    process.after_round()
                    process.check()
            stirred.clear()

    def run_for(self, seconds):
        over = []
        self.after(seconds, over.append, True)
        self.run_until(lambda: over)


class Process:
    """Like a `Loop`: events, a tick, and a call after each round of them. Time spent frozen hardly counts."""

    def __init__(self, world, name):
        self.world, self.name = world, name
        self.alive, self.frozen_at, self.backlog = True, None, []
        self.clock_error_s = -world.now
        world.processes.append(self)
        world.note(name, "starts")
        self.after(0, lambda: None)
        self.after(world.tick_s, self._tick)

    @property
    def now(self):
        return self.world.now + self.clock_error_s

    @property
    def awake(self):
        return self.alive and self.frozen_at is None

    def after(self, delay_s, action, *arguments):
        self.world.after(delay_s, action, *arguments, process=self)

    def _tick(self):
        self.after(self.world.tick_s, self._tick)
        self.tick()

    def tick(self):
        pass

    def after_round(self):
        pass

    def check(self):
        """Assert this process's invariants."""

    def check_idle(self):
        """Assert that nothing is left over, long after all jobs have ended."""

    def successor(self):
        """Start what takes this process's place after its death."""
        raise NotImplementedError

    def freeze(self):
        if self.awake:
            self.world.note(self.name, "freezes")
            self.frozen_at = self.world.now

    def thaw(self):
        if self.frozen_at is not None:
            self.world.note(self.name, "thaws")
            self.clock_error_s -= max(0, self.world.now - self.frozen_at - 1)
            backlog, self.backlog, self.frozen_at = self.backlog, [], None
            for action, arguments in backlog:
                self.after(0, action, *arguments)

    def kill(self):
        if self.alive:
            self.world.note(self.name, "dies")
            self.alive, self.frozen_at = False, None
            self.world.processes.remove(self)
