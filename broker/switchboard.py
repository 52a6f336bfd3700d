"""The broker's end of every session: frames in, frames out."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from feedline.broker.peers import Peer, Reader
from feedline.broker.state import BrokerState, Incoming
from feedline.protocol.errors import ProtocolError
from feedline.protocol.limits import CROWD_PEERS, MAX_PEERS, PROTOCOL_VERSION, TICK_S
from feedline.protocol.messages import Bye, Decoder, Message, Refused
from feedline.protocol.session import Session, ended, open_envelope
from feedline.protocol.text import plain

log = logging.getLogger("feedline")
_decode = Decoder(Incoming)


@dataclass(eq=False)
class _Line:
    session: Session
    peer: Peer
    route: bytes


def _can_wait(line: _Line, now: float) -> bool:
    """A reader that is under way, and whose trainer isn't waiting, gets its mail a tick's worth at a time."""
    role = line.peer.role
    return isinstance(role, Reader) and bool(role.ranges) and not role.need and now - line.session.sent_at < TICK_S / 2


class Switchboard:
    def __init__(self, state: BrokerState) -> None:
        self.state = state
        self.lines: dict[int, _Line] = {}
        self._line_of: dict[Peer, _Line] = {}
        self._with_mail: dict[Peer, None] = {}
        self._parting: list[tuple[int, bytes, bytes]] = []

    @property
    def crowded(self) -> bool:
        return len(self.lines) > CROWD_PEERS

    def receive(self, route: bytes, host: str, data: bytes, now: float) -> None:
        try:
            envelope = open_envelope(data)
        except ProtocolError as error:
            log.warning("ignored a frame from %s: %s", host, plain(error))
            return
        line = self.lines.get(envelope.session)
        if envelope.version != PROTOCOL_VERSION or (line is None and envelope.number != 0):
            self._parting.append((envelope.session, route, ended(envelope.session)))
            return
        if line is None:
            line = _Line(Session(envelope.session, now), Peer(host, self._with_mail), route)
            self.lines[envelope.session] = self._line_of[line.peer] = line
            if len(self.lines) > MAX_PEERS:
                self._end(line, now, "was refused", Refused("error", f"the broker has its limit of {MAX_PEERS} peers"))
                return
        messages = line.session.accept(envelope, now)
        if messages is None:
            self._end(line, now, "lost a message")
            return
        if line.session.received == envelope.number + 1:
            line.route, line.peer.heard_at = route, now
        if line.peer.outbox:
            self._with_mail[line.peer] = None  # What was held back may now be needed.
        try:
            for message in map(_decode, messages):
                if isinstance(message, Bye):
                    self._end(line, now, "left")
                    return
                self.state.handle(line.peer, message, now)
        except ProtocolError as error:
            log.warning("refused a message from %s: %s", host, plain(error))
            self._end(line, now, "was refused", Refused("error", f"the broker refused a message: {error}"))
        finally:  # At once, or the next frame of a replaced session would be refused as out of place.
            while self.state.replaced:
                if old := self._line_of.get(self.state.replaced.pop()):
                    self._end(old, now, "reconnected")

    def _end(self, line: _Line, now: float, why: str, last_word: Message | None = None) -> None:
        session = line.session
        del self.lines[session.id], self._line_of[line.peer]
        self.state.lost(line.peer, now, why)
        frames = session.wrap([last_word], now) if last_word else [ended(session.id)]
        self._parting += [(session.id, line.route, frame) for frame in frames]

    def unreachable(self, session: int, now: float) -> None:
        if line := self.lines.get(session):
            self._end(line, now, "disconnected")

    def tick(self, now: float) -> None:
        for line in list(self.lines.values()):
            if line.session.silent(now):
                self._end(line, now, "fell silent")
            else:
                self._with_mail[line.peer] = None  # For a heartbeat, if one is due.
        self.state.tick(now)

    def frames(self, now: float) -> list[tuple[int, bytes, bytes]]:
        """Plan, and give what to send: each frame with its session and route."""
        self.state.plan(now)
        frames: list[tuple[int, bytes, bytes]] = []
        crowded = self.crowded
        while self._with_mail:
            peers = list(self._with_mail)
            self._with_mail.clear()
            for peer in peers:
                line = self._line_of.get(peer)
                if line and crowded and _can_wait(line, now):
                    continue  # Until the next tick.
                mail, peer.outbox = peer.outbox, []
                if line:
                    try:
                        frames += [(line.session.id, line.route, frame) for frame in line.session.wrap(mail, now)]
                    except ProtocolError as error:
                        self._end(line, now, "was refused", Refused("error", f"the broker can't answer: {error}"))
        parting, self._parting = self._parting, []
        return parting + frames
