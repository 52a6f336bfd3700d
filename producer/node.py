"""What all parts of a pipeline's graph share."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeVar

from feedline.protocol.errors import FeedlineError
from feedline.protocol.limits import MAX_TRACEBACK_CHARS
from feedline.protocol.order import Failure

N = TypeVar("N", bound="Node")


class Traits(NamedTuple):
    """What a node adds to its pipeline's fingerprint."""

    label: str  # For people, with the numbers that decide the order of rows.
    order: Any = None  # Anything else that decides it.
    code: Any = None  # What only changes the rows' content.
    reorders: bool = True


@dataclass(eq=False)
class Node:
    """Immutable once built. `inputs` are the nodes that it reads."""

    inputs: tuple[Any, ...] = field(default=(), kw_only=True)

    def traits(self) -> Traits:
        raise NotImplementedError

    def walk(self) -> Iterator[Node]:
        for source in self.inputs:
            yield from source.walk()
        yield self

    def rewritten(self: N, change: Callable[[Any], Any]) -> N:
        """A copy with `change` applied to every node, from the sources on."""
        return change(replace(self, inputs=tuple(source.rewritten(change) for source in self.inputs)))  # type: ignore[no-any-return]


class Blamed(Exception):
    """Carries its cause through the steps that read many rows at once, with the origin of the one at fault."""

    def __init__(self, origin: str) -> None:
        self.origin = origin


def failure_of(error: BaseException, origin: Callable[[], str]) -> Failure:
    """An exception as text, without the frames that are Feedline's own."""
    where = error.origin if isinstance(error, Blamed) else origin()
    while error.__cause__ and (isinstance(error, Blamed) or isinstance(error.__cause__, StopIteration)):
        error = error.__cause__
    report = traceback.TracebackException.from_exception(error)
    ours = __file__.rpartition("/")[0].rpartition("/")[0]
    folders = tuple(f"{ours}/{folder}/" for folder in ("producer", "protocol"))
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(folders)]
    summary = "".join(report.format_exception_only()).strip()
    if isinstance(error, FeedlineError):
        summary = summary.removeprefix(f"{type(error).__module__}.")
    text = "".join(report.format()) if report.stack or not isinstance(error, FeedlineError) else ""
    return Failure(sendable(summary, 2000), sendable(where, 1000), sendable(text))


def sendable(text: str, most_chars: int = MAX_TRACEBACK_CHARS) -> str:
    if len(text) > most_chars:
        text = f"{text[: most_chars // 2]}\n[...]\n{text[-most_chars // 2 :]}"
    return text.encode("utf-8", "backslashreplace").decode()
