"""Linear programs, and streams of rows, on which a simplex can go wrong."""

import functools

import numpy as np
from numpy import inf

from benchmarks.common.programs import (
    AT_LEAST,
    AT_MOST,
    EQUAL,
    Arrays,
    optimum,
    stack,
    without_rows,
)
from jaxcl import lp

VARIABLES, ROWS = 6, 16
HINGE, QUANTILE = (1, 0), (0.25, 0.75)  # slopes, below and above


def _around(random, point, a, gaps, kinds):
    """A program that `point` satisfies, with every kind of bound."""
    below, above = np.transpose(kinds).astype(float)
    sides = np.where(above == inf, 1, 0) - np.where(below == inf, 1, 0)
    b = a @ point + gaps * np.where(
        np.isfinite(below + above), random.choice([-1, 1], len(a)), sides
    )
    lower, upper = point + random.choice([0, 1, 2, inf, inf], (2, len(point))) * [[-1], [1]]
    return Arrays(random.integers(-8, 9, len(point)) / 4, a, b, below, above, lower, upper)


def _kinds(random, rows):
    kinds = np.array([AT_MOST, AT_LEAST, EQUAL, HINGE, QUANTILE])
    return random.choice(kinds, rows, p=[0.3, 0.3, 0.06, 0.14, 0.2])


def _grid(random, *shape):
    """Normal numbers with so few digits that float32 adds and multiplies them exactly."""
    return np.round(64 * random.normal(size=shape)) / 64


def mixed(random, rows, variables):
    """Every kind of row and of bound."""
    point, a = _grid(random, variables), _grid(random, rows, variables)
    return _around(random, point, a, abs(_grid(random, rows)), _kinds(random, rows))


def degenerate(random, rows, variables):
    """Small whole numbers, and most rows pass through one point."""
    point, a = random.integers(-1, 2, variables), random.integers(-1, 2, (rows, variables))
    return _around(random, point, a, random.random(rows) < 0.2, _kinds(random, rows))


def redundant(random, rows, variables):
    """Rows that repeat, an equality that is the sum of two others, and two equal columns."""
    a = _grid(random, rows // 2, variables)[random.integers(rows // 2, size=rows)]
    kinds = _kinds(random, rows)
    a[2], a[-1], kinds[:3] = a[0] + a[1], 0, EQUAL
    a[:, -1] = a[:, 0]
    return _around(random, _grid(random, variables), a, random.integers(2, size=rows), kinds)


def infeasible(random, rows, variables):
    """The last constraint contradicts the sum of the three before it, by little or by much."""
    a, b = _grid(random, 3, variables), _grid(random, 3)
    program = mixed(random, rows - 4, variables).with_rows(a, b, *AT_MOST)
    return program.with_rows(a.sum(0)[None], b.sum() + random.choice([1 / 64, 4]), *AT_LEAST)


def unbounded(random, rows, variables):
    """There is a ray along which the cost falls, and no row's cost rises."""
    ray, a = random.choice([-1, 1], variables), _grid(random, rows, variables)
    kinds = np.where((a @ ray > 0)[:, None], random.choice([AT_LEAST, HINGE], rows), AT_MOST)
    program = _around(random, _grid(random, variables), a, abs(_grid(random, rows)), kinds)
    program.lower[ray < 0], program.upper[ray > 0] = -inf, inf
    return program._replace(cost=-ray * (1 + abs(program.cost)))


def regression(random, rows, variables):
    """Quantile regression on an intercept and on forecasts of a price, which are nearly alike."""
    price = 100 + 30 * _grid(random, rows, 1)
    a = np.c_[np.ones(rows), price + 2 * _grid(random, rows, variables - 1)]
    level, y = random.integers(1, 16) / 16, price[:, 0] + 5 * _grid(random, rows)
    return without_rows(np.zeros(variables)).with_rows(a, y, level, 1 - level)


def wild(random, rows, variables):
    """Median regression in which one feature of one row is a million or a billion."""
    a = np.c_[np.ones(rows), _grid(random, rows, variables - 1)]
    y = a.sum(1) + _grid(random, rows)
    a[3, 2] = random.choice([1e6, 1e9])
    return without_rows(np.zeros(variables)).with_rows(a, y, 0.5, 0.5)


KINDS = {
    kind.__name__: kind
    for kind in (mixed, degenerate, redundant, infeasible, unbounded, regression, wild)
}


def draw(kind, count, rows=ROWS, variables=VARIABLES, seed=0):
    """A batch of programs of one kind, and their optima."""
    random = np.random.default_rng(seed)
    programs = [KINDS[kind](random, rows, variables) for _ in range(count)]
    return stack(programs).astype(float), np.array([optimum(each) for each in programs])


def in_other_units(programs, powers, seed=0):
    """Give each row, variable and objective of a batch a unit between 10 to the ± `powers`.

    Returns the new programs, and the factors by which their `x` and their objectives have grown.
    """
    random = np.random.default_rng(seed)
    cost, a, b, below, above, lower, upper = programs

    def units(*shape):
        return 2.0 ** np.round(random.uniform(-1, 1, shape) * powers * np.log2(10))

    row = units(*b.shape) * random.choice([1, 3, 5], b.shape)
    x, total = units(*cost.shape), units(len(b), 1)
    rows = a * row[..., None] / x[:, None], b * row, below * total / row, above * total / row
    return Arrays(cost * total / x, *rows, lower * x, upper * x), x, total[:, 0]


def _quantiles(X, y, level=0.25):
    return without_rows(np.zeros(X.shape[1] + 1)), np.c_[np.ones(len(y)), X], y, level, 1 - level


def _prices(random, steps, window, unit=1):
    """Three forecasts that are nearly alike, of a price whose level moves."""
    price = 100 + 60 * np.sin(np.arange(steps) / 70) + 20 * random.normal(size=steps)
    forecasts = price[:, None] + 2 * random.normal(size=(steps, 3))
    return _quantiles(unit * forecasts, unit * (price + 5 * random.standard_t(3, steps)))


def _ties(random, steps, window):
    """Counts, so that many rows are equal, and many more lie on one plane."""
    X = random.integers(0, 2, (steps, 3))
    return _quantiles(X, X[:, 0] + random.poisson(0.5, steps), 0.5)


def _collinear(random, steps, window):
    """Two equal columns, and one that is mostly zero."""
    x, rare = random.normal(size=steps), random.random(steps) < 0.03
    return _quantiles(np.c_[x, x, rare], x + random.normal(size=steps))


def _jumps(random, steps, window):
    """The size of the numbers changes a thousandfold, up and down, every few windows."""
    size = 1000.0 ** (np.arange(steps) // (3 * window) % 2)
    X = random.normal(size=(steps, 3)) * size[:, None]
    return _quantiles(X, X.sum(1) + size * random.normal(size=steps))


def _spikes(random, steps, window):
    """Now and then a feature is 999,999, which some tables write for a gap."""
    X = random.normal(size=(steps, 3))
    y = X.sum(1) + random.normal(size=steps)
    X[5 :: 2 * window, 1] = 999_999
    return _quantiles(X, y)


def _weighted(random, steps, window):
    """The rows' weights span several powers of ten."""
    fixed, a, y, below, above = _prices(random, steps, window)
    weights = random.lognormal(0, 2, steps)
    return fixed, a, y, weights * below, weights * above


def _hinges(random, steps, window):
    """IST's program, on votes."""
    fixed = without_rows(np.zeros(4), 0).with_rows(np.ones((1, 4)), 1, *EQUAL)
    return fixed, np.sign(random.normal(0.3, 1, (steps, 4))), 0.3, 1, 0


def _cvar(random, steps, window):
    """The portfolio of three assets whose worst fifth of days, in percent, is least bad."""
    fixed = without_rows([0, 0, 0, 1], [0, 0, 0, -inf]).with_rows([[1, 1, 1, 0]], 1, *EQUAL)
    returns = random.standard_t(4, (steps, 3)) * [1, 2, 3]
    return fixed, np.c_[returns, np.ones(steps)], 0, 1 / (0.2 * window), 0


def _constraints(random, steps, window):
    """Constraints come and go. Some windows have no solution."""
    a, b = random.normal(size=(steps, 4)), random.normal(1, 0.9, steps)
    return without_rows([1, -1, 2, 0.5]), a, b, *AT_MOST


STREAMS = {
    "prices": _prices,
    "millions": functools.partial(_prices, unit=1e5),
    "ties": _ties,
    "collinear": _collinear,
    "jumps": _jumps,
    "spikes": _spikes,
    "weighted": _weighted,
    "hinges": _hinges,
    "CVaR": _cvar,
    "constraints": _constraints,
}


def streams(steps, window, seed=0):
    """One stream of each kind, with four variables: their fixed programs, and their `lp.Rows`."""
    random, fixed, rows = np.random.default_rng(seed), [], []
    for kind in STREAMS.values():
        program, a, *others = kind(random, steps, window)
        fixed.append(program.padded(1, 4))
        rows.append([a, *(np.broadcast_to(field, steps) for field in others)])
    fields = (np.array(field, np.float32) for field in zip(*rows, strict=True))
    return stack(fixed).astype(np.float32), lp.Rows(*fields)


def in_window(fixed, rows, stream, step, window):
    """The whole program of one of those streams, after one of its steps."""
    latest = stream, slice(max(step + 1 - window, 0), step + 1)
    fields = rows.a, rows.b, rows.below, rows.above
    return fixed.at(stream).with_rows(*(field[latest] for field in fields))
