"""What a batch holds."""

from collections import OrderedDict, defaultdict, namedtuple
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import pytest
import torch
from odd_samples import spelled
from PIL import Image

import feedline as fl

Point = namedtuple("Point", "x y")


@pytest.fixture(params=["indexed", "sharded", "made whole"])
def stack(request):
    def stacked(rows):
        source = fl.indexed(rows) if request.param == "indexed" else fl.sharded(iter, [rows])
        batches = source.batch(len(rows))
        (batch,) = batches.map(lambda batch: batch) if request.param == "made whole" else batches
        return batch

    return stacked


@pytest.mark.parametrize(
    ("rows", "batch"),
    [
        ([np.float32(1.5)] * 2, np.array([1.5, 1.5], np.float32)),
        ([True, False], np.array([True, False])),
        ([np.uint8(255)] * 2, np.array([255, 255], np.uint8)),
        ([2**53 + 1, 0], np.array([2**53 + 1, 0])),
        ([0] * 3000 + [0.5], np.array([0] * 3000 + [0.5])),
        ([np.uint8(200), np.int8(-1)], np.array([200, -1], np.int16)),
        ([[0, 1], [0.5, 1]], np.array([[0, 1], [0.5, 1]])),
        ([[np.float32(1), np.array(2, np.float32)]], np.array([[1, 2]], np.float32)),
        (["a", "é\0"], ["a", "é\0"]),
        ([b"\0", bytearray(b"a")], [b"\0", b"a"]),
        ([1, None], [1, None]),
        ([Image.new("L", (2, 1), 7)], np.full((1, 1, 2), 7, np.uint8)),
        ([Point(1, "a"), Point(2, "b")], Point(np.array([1, 2]), ["a", "b"])),
        ([{3: 1.0, "3": 2}], {3: np.array([1.0]), "3": np.array([2])}),
        ([OrderedDict(a=1, b=2), defaultdict(int, b=4, a=3)], {"a": np.array([1, 3]), "b": np.array([2, 4])}),
        ([[(1, "a"), (2, "b")]], [(np.array([1]), ["a"]), (np.array([2]), ["b"])]),
        ([np.ones(2, ml_dtypes.bfloat16)], np.ones((1, 2), ml_dtypes.bfloat16)),
        ([(torch.ones(2, dtype=torch.bfloat16), 1)], (torch.ones(1, 2, dtype=torch.bfloat16), torch.tensor([1]))),
        ([torch.ones(1, requires_grad=True) * 2], torch.full((1, 1), 2.0)),
        ([np.array(7, np.uint16)] * 2, np.array([7, 7], np.uint16)),
        ([np.zeros((0, 3), np.int8)] * 2, np.zeros((2, 0, 3), np.int8)),
        ([np.array([1, 256], ">i4")], np.array([[1, 256]], np.int32)),
        ([np.arange(4).reshape(2, 2).T[::-1]], np.array([[[1, 3], [0, 2]]])),
        ([np.broadcast_to(1.0, 2)], np.ones((1, 2))),
    ],
)
def test_values_dtypes_and_nestings_are_kept(stack, rows, batch):
    assert spelled(stack(rows)) == spelled(batch)


@dataclass
class Example:
    x: int


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"n": 2**53 + 1}, {"n": 0.5}], r"field \['n'\] mixes float64 and int64"),
        ([{"n": 2**70}], r"field \['n'\] has an integer"),
        ([Example(1)], "is an Example.*dataclasses.asdict"),
        ([{(1, 2): 3}], "Keys must be strings or integers"),
        ([{"x": np.zeros(2, [("a", "i4")])}], r"field \['x'\] has dtype"),
        ([{"a": 1}] * 9 + [{"a": 1, "b": 2}], r"(?s)(?=.*(row|sample) 9).*has the key 'b'"),
        ([{"a": 1, "b": 2}] * 9 + [{"a": 1}], r"(?s)(?=.*(row|sample) 9).*lacks the key 'b'"),
        ([(1, 2), (1, 2, 3)], "is a tuple of 3"),
    ],
)
def test_what_cannot_be_stacked_is_named(stack, rows, message):
    with pytest.raises(fl.FeedlineError, match=message):
        stack(rows)
