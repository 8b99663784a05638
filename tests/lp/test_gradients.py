"""Gradients through the basis, against finite differences in float64."""

import functools

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks.common import awkward_programs, programs
from jaxcl import lp

COUNT, STEP, WINDOW = 24, 1e-7, 8
FIELDS = programs.Arrays._fields


def solved(arrays):
    done = lp.solve(arrays.program())
    return done.x, done.objective, done.duals


def streamed(arrays):
    """The same rows as a stream, with its constraints made soft."""
    rows = lp.Rows(arrays.a, arrays.b, arrays.below.clip(max=2), arrays.above.clip(max=3))
    run = lp.simulate(lp.Program(arrays.cost, None, arrays.lower, arrays.upper), rows, WINDOW)
    return run.x, run.objective, run.scores


@functools.cache
def problem(function):
    """Some programs with unique optima, a number for each from all its results, and gradients."""
    random = np.random.default_rng(0)
    batch, _ = awkward_programs.draw("mixed", COUNT)
    batch = programs.Arrays(*(x + 1e-3 * random.random(x.shape) for x in batch))
    batch = batch._replace(lower=batch.lower.clip(-9) - 0.1, upper=batch.upper.clip(max=9) + 0.1)
    weights = [random.normal(size=x.shape) for x in jax.eval_shape(function, batch)]

    def total(batch):
        pairs = zip(function(batch), weights, strict=True)
        each = sum((result * weight).reshape(COUNT, -1).sum(1) for result, weight in pairs)
        return each.sum(), each

    gradient_and_values = jax.jit(jax.grad(total, has_aux=True))
    return batch, lambda batch: jax.device_get(gradient_and_values(batch))


@pytest.mark.parametrize("function", [solved, streamed])
@pytest.mark.parametrize("field", FIELDS)
def test_gradients_match_finite_differences(function, field, x64):
    batch, differentiate = problem(function)
    value = getattr(batch, field)
    direction = np.random.default_rng(1).normal(size=value.shape)
    ahead, behind = (
        differentiate(batch._replace(**{field: value + step * direction}))[1]
        for step in (STEP, -STEP)
    )
    slopes = (getattr(differentiate(batch)[0], field) * direction).reshape(COUNT, -1).sum(1)
    assert abs(slopes).max() > 0.1
    assert_allclose(slopes, (ahead - behind) / (2 * STEP), rtol=1e-4, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("function", [solved, streamed])
def test_a_bad_program_leaves_its_neighbours_gradients_alone(function, x64):
    batch, differentiate = problem(function)
    damaged = batch.astype(float)
    damaged.a[0, 0, 0] = np.nan
    for ours, theirs in zip(differentiate(damaged)[0], differentiate(batch)[0], strict=True):
        assert_allclose(ours[1:], theirs[1:], equal_nan=False)
