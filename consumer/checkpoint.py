"""A loader's saved state: its format, and the checks on one that comes back."""

from __future__ import annotations

import json
from itertools import zip_longest
from typing import Any

import msgspec
from msgspec import Struct

from feedline.protocol.errors import Mismatch, UsageError
from feedline.protocol.limits import MAX_PARAMS_BYTES
from feedline.protocol.order import Count, Cursor
from feedline.protocol.stream import StreamInfo
from feedline.protocol.text import a_type

STATE_FORMAT = 1
_ANEW = "Undo that edit, or leave the state out and call set_epoch to begin at an epoch's start."


class State(Struct, frozen=True):
    format: int
    order: list[tuple[str, str]]  # A label and a digest for each source and step that decides the rows.
    python: str
    cursor: Cursor
    next_params: str
    step: Count
    samples: Count


def order_of(info: StreamInfo) -> list[tuple[str, str]]:
    return [(part.label, part.order) for part in info.parts if part.order is not None]


def saved(info: StreamInfo, cursor: Cursor, next_params: str, step: int, samples: int) -> dict[str, Any]:
    state = State(STATE_FORMAT, order_of(info), info.python, cursor, next_params, step, samples)
    return msgspec.json.decode(msgspec.json.encode(state), type=dict[str, Any])


def parsed(state: object) -> State:
    version = state.get("format") if isinstance(state, dict) else None
    if type(version) is int and version != STATE_FORMAT:
        raise Mismatch(f"this state has format {version}, and this Feedline reads format {STATE_FORMAT}. Upgrade it.")
    try:
        result = msgspec.convert(state, State)
        for params in (result.cursor.params, result.next_params):
            encoded_params({**json.loads(params)})
    except (ValueError, TypeError, RecursionError, msgspec.ValidationError) as error:
        raise UsageError(f"this isn't a loader's state_dict: {error}") from None
    return result


def check_fits(state: State, info: StreamInfo) -> None:
    for then, now in zip_longest(state.order, order_of(info), fillvalue=("no further step", "")):
        if then[0] != now[0]:
            raise Mismatch(f"the state was saved from a pipeline with {then[0]}, where this one has {now[0]}. {_ANEW}")
        if then[1] != now[1] and state.python == info.python:
            raise Mismatch(
                f"the code or data of {now[0]} has changed since the state was saved, so its rows may differ. " + _ANEW
            )
    cursor, order = state.cursor, info.order
    if info.live and len(cursor.open) <= 1:
        return  # Only the broker knows which rows a live stream still has.
    tasks = [task for task, _, _ in cursor.open]
    one_phase = len({order.phase_of(task)[1] for task in tasks}) <= 1
    sound = len(set(tasks)) == len(tasks) and max(tasks, default=-1) < cursor.next_task <= order.tasks and one_phase
    begun = bool(cursor.next_task) == (cursor.row > 0 and not order.plain)
    if not (sound and begun) or (order.limit is not None and cursor.row > order.limit):
        raise Mismatch("the state names a place that this pipeline doesn't have")


def encoded_params(params: dict[str, Any]) -> str:
    """One text for equal params, so that jobs which set the same share their rows."""

    def plain_value(value: Any) -> Any:
        if hasattr(value, "tolist"):
            return value.tolist()
        raise TypeError(f"{a_type(value)} isn't plain data")

    try:
        text = json.dumps(params, sort_keys=True, separators=(",", ":"), default=plain_value)
    except (TypeError, ValueError, RecursionError) as error:
        raise UsageError(f"params must be JSON data, such as numbers, strings, lists and dicts: {error}") from None
    if len(text) > MAX_PARAMS_BYTES:
        raise UsageError(f"params take {len(text)} bytes, over the limit of {MAX_PARAMS_BYTES}. Pass a file's name.")
    if not _keys_are_text(params):
        raise UsageError("dicts in params need string keys, since JSON would turn others into strings")
    return text


def _keys_are_text(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _keys_are_text(item) for key, item in value.items())
    return not isinstance(value, list | tuple) or all(map(_keys_are_text, value))
