"""`device="cuda"`: on a simulated GPU whose copies are as late as CUDA allows, and on a real one if there is one."""

import threading
from contextlib import contextmanager

import numpy as np
import pytest
from cluster import wait_until

import feedline as fl

torch = pytest.importorskip("torch")

WIDTH = 2**17  # A batch of 8 rows is a block of its own.
LARGE = fl.indexed(range(160)).map(lambda row: (np.full(WIDTH, row, np.int32), row, str(row))).batch(8)
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


class Stream:
    """Copies are done only when someone waits for them. It sees their sources by address, as a GPU does."""

    def __init__(self, device):
        self.device, self.copies, self.done = device, [], 0

    def run_to(self, count):
        for address, target in self.copies[self.done : count]:
            memory = np.ctypeslib.as_array((np.ctypeslib.ctypes.c_uint8 * target.nbytes).from_address(address))
            target.view(-1).view(torch.uint8).numpy()[:] = memory
        self.done = max(self.done, count)

    def synchronize(self):
        self.run_to(len(self.copies))

    def record_event(self):
        return Event(self, len(self.copies))


class Event:
    def __init__(self, stream, count):
        self.stream, self.count = stream, count

    def query(self):
        return self.stream.done >= self.count


class SimulatedGpus:
    """It is also the trainer's stream, whose kernels wait in line until `run_kernels`."""

    def __init__(self):
        self.local, self.side, self.awaited, self.pinned, self.kept = threading.local(), None, [], [], set()

    def current_device(self):
        return getattr(self.local, "device", 0)

    @contextmanager
    def _with(self, name, value):
        before = dict(vars(self.local))
        setattr(self.local, name, value)
        yield
        vars(self.local).clear()
        vars(self.local).update(before)

    def new_stream(self, device):
        self.side = Stream(device)
        return self.side

    def wait_event(self, event):
        self.awaited.append(event)

    def run_kernels(self):
        while self.awaited:
            self.side.run_to(self.awaited.pop().count)

    def is_pinned(self, address):
        return any(tensor.data_ptr() <= address < tensor.data_ptr() + len(tensor) for _, tensor in self.pinned)

    def install(self, patch):
        empty = torch.empty

        def pinned_empty(size, *, dtype, pin_memory):
            self.pinned.append((self.current_device(), empty(size, dtype=dtype)))
            return self.pinned[-1][1]

        def to(tensor, device, non_blocking):
            assert self.local.stream is self.side and device == self.side.device
            if not self.is_pinned(tensor.data_ptr()):
                return tensor.clone()  # CUDA has read pageable memory by the time that it returns.
            self.side.copies.append((tensor.data_ptr(), torch.full_like(tensor, -1)))
            return self.side.copies[-1][1]

        patch(torch, "empty", pinned_empty)
        patch(torch.Tensor, "to", to)
        patch(torch.Tensor, "record_stream", lambda tensor, stream: self.kept.add((tensor.data_ptr(), stream)))
        patch(torch.cuda, "device_count", lambda: 2)
        patch(torch.cuda, "current_device", self.current_device)
        patch(torch.cuda, "current_stream", lambda device: self)
        patch(torch.cuda, "Stream", self.new_stream)
        patch(torch.cuda, "device", lambda device: self._with("device", device.index))
        patch(torch.cuda, "stream", lambda stream: self._with("stream", stream))


@pytest.fixture
def gpus(monkeypatch):
    simulated = SimulatedGpus()
    simulated.install(monkeypatch.setattr)
    return simulated


def check(batches, first=0):
    for step, (pixels, labels, names) in enumerate(batches, first):
        rows = list(range(8 * step, 8 * step + 8))
        assert pixels.amin(1).tolist() == pixels.amax(1).tolist() == labels.tolist() == rows
        assert names == list(map(str, rows))


def test_batches_are_right_however_late_the_copies_run(gpus, way):
    with fl.load(LARGE, workers=1, device="cuda") as loader:
        batches = list(loader)
        assert len(batches) == 20 and len(gpus.side.copies) >= 20 and gpus.side.done == 0
        gpus.run_kernels()
        check(batches)
    assert {(pixels.data_ptr(), gpus) for pixels, _, _ in batches} <= gpus.kept


def test_pinned_memory_is_used_again_and_only_the_chosen_gpu_is_touched(gpus):
    gpus.local.device = 1
    with fl.load(LARGE, workers=1, device="cuda") as loader:
        for step, batch in enumerate(loader.steps(60)):
            gpus.run_kernels()
            check([batch], step % 20)
    assert gpus.side.device == torch.device("cuda:1")
    assert {device for device, _ in gpus.pinned} == {1} and len(gpus.pinned) < 20


def test_the_next_batches_are_sent_early_and_the_state_does_not_count_them(gpus):
    with fl.load(LARGE, workers=1, device="cuda") as loader:
        start, batches = loader.state_dict(), iter(loader)
        next(batches)
        wait_until(lambda: loader.stats()["batches_ready"] >= 3)
        next(batches)
        assert (len(gpus.side.copies), loader.state_dict()["samples"]) == (4, 16)
        loader.load_state_dict(start)
        again = list(loader.steps(5))
    check(again)  # Closing has waited for the copies.


def test_a_collate_fn_keeps_its_classes_and_fails_in_its_own_turn(gpus):
    from collections import UserDict

    def collate(rows):
        if 8 in rows:
            raise KeyError(rows)
        return UserDict(rows=torch.tensor(rows), halves=np.array(rows) / 2)

    with fl.load(fl.arrays(np.arange(20)), workers=1, batch_size=4, collate_fn=collate, device="cuda") as loader:
        batches = iter(loader)
        first, second = next(batches), next(batches)
        with pytest.raises(KeyError):
            next(batches)
        assert loader.step == 2
    assert type(first) is UserDict and torch.is_tensor(first["halves"]) and second["rows"].tolist() == [4, 5, 6, 7]


@pytest.mark.parametrize(("device", "message"), [("gpu", "isn't a torch device"), ("cuda:99", "torch sees")])
def test_a_wrong_device_is_refused_at_once(device, message):
    with pytest.raises(fl.UsageError, match=message):
        fl.load(LARGE, workers=0, device=device)


def test_other_devices_get_a_plain_copy():
    assert next(iter(fl.load(LARGE, workers=0, device="meta")))[0].is_meta


@needs_a_gpu
def test_batches_are_right_under_a_slow_kernel():
    with fl.load(LARGE, workers=1, device="cuda") as loader:
        sums = []
        for pixels, _, _ in loader:
            torch.cuda._sleep(50_000_000)
            sums.append(pixels.sum(1))
    assert torch.cat(sums).tolist() == [WIDTH * row for row in range(160)]


@needs_a_gpu
def test_batches_go_to_the_current_gpu():
    last = torch.cuda.device_count() - 1
    with torch.cuda.device(last), fl.load(LARGE, workers=1, device="cuda") as loader:
        batches = list(loader)
    check(batches)
    assert {pixels.device.index for pixels, _, _ in batches} == {last}
