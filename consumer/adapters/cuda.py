"""Batches to a GPU: from pinned memory, on a stream of their own."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, MutableMapping
from typing import Any

from feedline.protocol.extras import need
from feedline.protocol.tensors import torch_converter
from feedline.protocol.values import kind_of


class CudaTransfer:
    """Make it on the trainer's thread: a device without an index is that thread's current one."""

    def __init__(self, device: Any) -> None:
        torch = self._torch = need("torch")
        self._device = torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
        self._stream = torch.cuda.Stream(self._device)
        self._reading: deque[tuple[Any, Any]] = deque()  # An event, and the host's memory that is read until then.

    def pinned(self, size: int) -> memoryview:
        """From any thread. One that has chosen no device would open a context on GPU 0."""
        torch = self._torch
        with torch.cuda.device(self._device):
            # torch rounds up to a power of two in any case.
            return memoryview(torch.empty(1 << (size - 1).bit_length(), dtype=torch.uint8, pin_memory=True).numpy())

    def send(self, batch: Any) -> Any:
        while self._reading and self._reading[0][0].query():
            self._reading.popleft()
        copies: list[Any] = []

        def start_copy(leaf: Any) -> Any:
            leaf = torch_converter()(leaf) if kind_of(leaf) == "array" else leaf
            if kind_of(leaf) != "tensor" or leaf.is_sparse:
                return leaf
            copies.append(leaf.to(self._device, non_blocking=True))
            return copies[-1]

        try:
            with self._torch.cuda.stream(self._stream):
                sent = _mapped(batch, start_copy)
        finally:
            event = self._stream.record_event()
            self._reading.append((event, batch))
        return sent, copies, event

    def receive(self, parcel: Any) -> Any:
        sent, copies, event = parcel
        current = self._torch.cuda.current_stream(self._device)
        current.wait_event(event)
        for tensor in copies:
            tensor.record_stream(current)  # Or its memory could go to a later copy while a kernel still reads it.
        ours = set(map(id, copies))
        # What else a collate_fn returns, such as a graph, may know how to move itself.
        return _mapped(sent, lambda leaf: leaf.to(self._device) if id(leaf) not in ours and _moves(leaf) else leaf)

    def close(self) -> None:
        if self._reading:
            self._stream.synchronize()
            self._reading.clear()


def _moves(value: Any) -> bool:
    return callable(getattr(type(value), "to", None))


def _mapped(value: Any, fn: Callable[[Any], Any]) -> Any:
    """Containers keep their classes, such as a tokenizer's BatchEncoding."""
    kind = kind_of(value)
    if kind == "dict":
        mapped = copy.copy(value) if isinstance(value, MutableMapping) else {}
        mapped.update({key: _mapped(item, fn) for key, item in value.items()})
        return mapped
    if kind == "named":  # A PackedSequence is one, and keeps part of itself on the host.
        return fn(value) if _moves(value) else value._make(_mapped(item, fn) for item in value)
    return type(value)(_mapped(item, fn) for item in value) if kind in ("tuple", "list") else fn(value)
