"""`fl.Variable`: the latest value of something, such as a policy's weights."""

from __future__ import annotations

from functools import partial
from typing import Any

from feedline.consumer.adapters import converter
from feedline.protocol import calls as c
from feedline.protocol.endpoint import Endpoint, Sender
from feedline.protocol.errors import ShapeError, UsageError, whole_number
from feedline.protocol.limits import MAX_NESTING
from feedline.protocol.table import CONTAINERS, Form, Ragged, Table
from feedline.protocol.tensors import torch_converter
from feedline.protocol.text import show_bytes
from feedline.protocol.tree import Convert, container_form, nested, samples, tabulate
from feedline.protocol.values import Path, as_array, canonical, kind_of


class Variable(Endpoint):
    """It connects at first use, and again in a forked or unpickled copy, so `fl.live` code can hold one."""

    def __init__(
        self,
        name: str,
        *,
        to: str | None = None,
        device: Any = None,
        broker: str | None = None,
        timeout: float | None = None,
    ) -> None:
        super().__init__("variable", name, broker, timeout)
        self._options, self._convert = {"to": to, "device": device, **self._options}, converter(to, device)
        self._sender: _Opener | None = None
        self._held: tuple[int, int, Any] | None = None  # The variable's id, a version, and its value.

    def set(self, value: Any, *, version: int | None = None) -> int:
        """Returns the version, which is one more than the last by default, once the value is on the broker's disk."""
        version = None if version is None else whole_number("version", version, 0)
        table, remote = _one_row(value, ()), self._opener().remote
        with remote.lock:
            remote.wait(lambda: remote.opened)
            if table.nbytes > remote.opened.max_bytes:
                raise UsageError(
                    f"a value of {show_bytes(table.nbytes)} takes over half of the broker's --store-memory, which "
                    f"allows {show_bytes(remote.opened.max_bytes)}"
                )
            result: int = remote.result(remote.send(c.Set(version), table)).value
            return result

    def get(self, *, at_least: int = 0) -> tuple[int, Any]:
        """The latest version and its value, once there is one that new. If it is unchanged, it is the same object."""
        at_least, remote = whole_number("at_least", at_least, 0), self._opener().remote
        with remote.lock:
            held = self._held
            call = remote.send(c.Get(at_least, held and held[:2]))
            try:
                version = remote.result(call).value
            finally:
                remote.cancel(call)
            if call.table is not None:
                held = self._held = remote.opened.id, version, _value_of(call.table, self._convert)
            assert held
            return held[1:]

    def close(self) -> None:
        """The value stays in the broker."""
        self._disconnect(self._sender)

    def __reduce__(self) -> Any:
        return partial(Variable, **self._options), (self.name,)

    def _opener(self) -> _Opener:
        if self._sender is None or self._sender.remote.forked:
            self._sender = self._connect(_Opener(self.name))
        self._sender.check()
        return self._sender


class _Opener(Sender):
    def opening(self) -> c.OpenVariable:
        return c.OpenVariable(self.id, self.name, self.known)


def _one_row(value: Any, path: Path) -> Table:
    """As `tabulate` would give it, but viewing the arrays, which may take gigabytes."""
    kind = kind_of(value)
    if len(path) > MAX_NESTING:
        raise ShapeError(f"a value is nested more than {MAX_NESTING} levels deep")
    if kind == "tensor" or (kind == "array" and value.ndim and value.dtype.kind not in "USTO"):
        return Table(Form("tensor" if kind == "tensor" else "array"), [as_array(value, path)[None]], 1)
    if kind in CONTAINERS and (kind != "list" or any(kind_of(item) != "python" for item in value)):
        items = value.items() if kind == "dict" else enumerate(value)
        return Table.nest(container_form(value, path), [_one_row(item, (*path, key)) for key, item in items], 1)
    return tabulate([canonical(value, path)])


def _value_of(table: Table, convert: Convert | None) -> Any:
    kind = table.form.kind
    if kind in CONTAINERS:
        return next(nested(table.form, [iter([_value_of(child, convert)]) for child in table.children()], 1))
    if kind not in ("array", "tensor") or isinstance(table.columns[0], Ragged):
        return next(samples(table, convert))
    convert = convert or (torch_converter() if kind == "tensor" else None)
    return convert(table.columns[0][0, ...]) if convert else table.columns[0][0]
