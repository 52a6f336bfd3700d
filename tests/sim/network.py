"""Frames between the real Switchboard and real Callers, over links that delay, lose, repeat and reorder them."""

from collections import Counter

from feedline.broker.state import BrokerState
from feedline.broker.switchboard import Switchboard
from feedline.protocol.messages import Bye, ProducerWelcome
from feedline.protocol.session import Caller

from . import invariants
from .world import Process


class Network:
    def __init__(self, world, delays_s=(0.001,)):
        self._world, self._delays_s = world, delays_s
        self.peers = {}  # By route.
        self.cuts = Counter()  # By sender's and receiver's names.
        self.storms = 0
        self._clear_at = {}  # When each link's last frame arrives.

    def passes(self, sender, receiver):
        return not self.cuts.get((sender, receiver))

    def send(self, sender, receiver, frame):
        world, link = self._world, (sender.name, receiver.name)
        if self.cuts.get(link):
            return
        if self.storms and world.chance(0.3):
            for _ in range(world.pick(0, 1, 2, 2)):
                receiver.after(world.pick(0.001, 0.001, 0.02, 0.5, 4), receiver.receive, sender, frame)
            return
        arrives_at = self._clear_at[link] = max(self._clear_at.get(link, 0), world.now + world.pick(*self._delays_s))
        receiver.after(arrives_at - world.now, receiver.receive, sender, frame)


def new_switchboard(gate=1):
    return Switchboard(BrokerState(ProducerWelcome(False, gate, 1)))


class Broker(Process):
    def __init__(self, world, gate=1):
        super().__init__(world, "broker")
        self.switchboard = new_switchboard(gate)
        self.state = self.switchboard.state
        world.broker = self

    def receive(self, sender, frame):
        self.world.note(sender.name, "to the broker", frame)
        self.switchboard.receive(sender.route, "10.0.0.1", frame, self.now)

    def tick(self):
        self.switchboard.tick(self.now)

    def after_round(self):
        network, again = self.world.network, True
        while again:
            again = False
            for session, route, frame in self.switchboard.frames(self.now):
                peer = network.peers[route]
                if not peer.closed:
                    network.send(self, peer, frame)
                elif session in self.switchboard.lines:
                    self.switchboard.unreachable(session, self.now)
                    again = True

    def check(self):
        for invariant in invariants.OF_THE_BROKER:
            invariant(self.state)

    def check_idle(self):
        invariants.broker_is_idle(self.state)

    def successor(self):
        return Broker(self.world)


class Peer(Process):
    """Any machine that a Caller keeps in a session, as an Uplink does."""

    def __init__(self, world, name, machine):
        super().__init__(world, name)
        self.machine = machine
        self.caller = Caller(machine, world.new_id, self.now)
        self.route = str(len(world.network.peers)).encode()
        self.closed = False  # Whether the broker can tell that its socket has gone.
        world.network.peers[self.route] = self

    def receive(self, sender, frame):
        self.world.note(self.name, "from the broker", frame)
        self.caller.receive(frame, self.now)

    def tick(self):
        if self.caller.session.silent(self.now):
            self.caller.restart(self.now)

    def after_round(self):
        for frame in self.caller.frames(self.now):
            self.world.network.send(self, self.world.broker, frame)

    def leave(self):
        """With a goodbye."""
        if self.awake:
            self.machine.outbox.append(Bye())
            Peer.after_round(self)
        self.kill()
        self.closed = True


class Reader(Peer):
    """It is its own Position's feed, in place of a ServedFeed."""

    def __init__(self, world, name, window):
        super().__init__(world, name, window)
        self.window, self.seek, self.change_params = window, window.seek, window.change_params

    def next_block(self):
        block = next((block for block in self.window.ready if not block.used), None)
        if block:
            block.begun = True
        elif self.window.error:
            raise self.window.error
        return block
