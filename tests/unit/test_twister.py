"""Generators that are seeded and swapped as memory, against their own methods."""

import random

import numpy as np
import pytest
from scipy import stats

import feedline as fl
from feedline.producer.context import die_for


@pytest.mark.parametrize("normals", [0, 1, 2, 701])
def test_a_restored_generator_is_as_its_own_methods_saw_it(normals):
    python, numpy = random.Random(5), np.random.RandomState(5)
    for generator, normal, state in (
        (python, lambda: python.gauss(0, 1), python.getstate),
        (numpy, numpy.normal, numpy.get_state),
    ):
        die, _ = die_for(generator), [normal() for _ in range(normals)]
        before, saved = state(), die.save()
        die.seed(1, 2)
        normal()
        die.restore(saved)
        np.testing.assert_equal(state(), before)


def test_the_callers_own_bit_generator_is_left_alone():
    batches, usual = (
        iter(fl.indexed(range(9000)).map(lambda _: np.random.random()).batch(10)),
        np.random.get_bit_generator(),
    )
    next(batches)
    try:
        np.random.set_bit_generator(np.random.PCG64(1))
        assert len(list(batches)) == 899
        assert np.random.random() == np.random.RandomState(np.random.PCG64(1)).random()
    finally:
        np.random.set_bit_generator(usual)


def test_rows_draw_unrelated_numbers_from_random():
    draws = np.array(list(fl.indexed(range(300)).map(lambda _: [random.random() for _ in range(700)])))
    assert len(np.unique(draws)) == draws.size
    assert stats.kstest(draws.ravel(), "uniform").pvalue > 1e-3
    assert np.abs(np.corrcoef(draws) - np.eye(300)).max() < 0.25
