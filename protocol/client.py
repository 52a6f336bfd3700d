"""One question to the broker, and its answer."""

from __future__ import annotations

from contextlib import closing
from pathlib import Path
from typing import Any

from feedline.protocol.address import Address
from feedline.protocol.link import Loop
from feedline.protocol.messages import Decoder, Message, Refused
from feedline.protocol.uplink import Uplink, Wait


class _Question:
    def __init__(self, question: Message, answer: type[Message], loop: Loop) -> None:
        self._question, self._loop = question, loop
        self.decode = Decoder(answer | Refused)
        self.outbox: list[Message] = []
        self.answer: Any = None

    def greet(self) -> None:
        self.outbox.append(self._question)

    def handle(self, message: Message) -> None:
        if isinstance(message, Refused):
            raise message.error()
        self.answer = message
        self._loop.stop()


def ask(broker: Address, key_file: Path, question: Message, answer: type[Message], wait: Wait) -> Any:
    with closing(Loop()) as loop:
        machine = _Question(question, answer, loop)
        with closing(Uplink(loop, broker, key_file, machine)) as uplink:
            loop.after_round.append(uplink.flush)
            loop.on_tick.append(lambda: wait.check(uplink.trouble or "the broker's answer"))
            loop.run()
    return machine.answer
