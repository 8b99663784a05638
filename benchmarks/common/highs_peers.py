"""HiGHS as the peer of `jaxcl.lp`, set up in several ways so that the fastest can be reported.

Each function here is one way. `fastest` tries them all on a sample of the work.
"""

import functools
import time

import highspy
import numpy as np

from benchmarks.common.highs import DUAL_SIMPLEX, INFINITY, PRIMAL_SIMPLEX, new_solver

LEAN = {"simplex_scale_strategy": 0, "dual_simplex_cost_perturbation_multiplier": 0.0}
OPTIONS = {
    "dual simplex": {"simplex_strategy": DUAL_SIMPLEX},
    "lean dual simplex": {"simplex_strategy": DUAL_SIMPLEX, **LEAN},
    "lean dual simplex, Devex": {"simplex_dual_edge_weight_strategy": 1, **LEAN},
    "primal simplex": {"simplex_strategy": PRIMAL_SIMPLEX, **LEAN},
}
BLOCK = 16  # rows that `dual_in_blocks` adds to its model at a time


def _dense(matrix):
    """The number of entries, the starts, the indices and the values of a matrix's rows."""
    count, length = matrix.shape
    indices = np.tile(np.arange(length, dtype=np.int32), count)
    return matrix.size, np.arange(count, dtype=np.int32) * length, indices, matrix.ravel()


def _add_columns(solver, X, y, lower, upper):
    solver.addCols(len(y), -y, np.full(len(y), lower), np.full(len(y), upper), *_dense(X))


def _dual_of_quantile(X, y, level, options):
    """Maximise `y @ d` with `X.T @ d = 0` and `level - 1 <= d <= level`: a column for each row."""
    solver, zeros = new_solver(**options), np.zeros(X.shape[1])
    solver.addRows(len(zeros), zeros, zeros, 0, [], [], [])
    _add_columns(solver, X, y, level - 1, level)
    return solver


def dual_form(X, y, level, window, **options):
    """Yield each full window's coefficients. One column is added and one deleted at each step."""
    solver = _dual_of_quantile(X[:window], y[:window], level, options)
    every = np.arange(X.shape[1], dtype=np.int32)
    for row in range(window, len(y) + 1):
        solver.run()
        yield np.negative(solver.getSolution().row_dual)
        if row < len(y):
            solver.addCol(-y[row], level - 1, level, len(every), every, X[row])
            solver.deleteCols(1, every[:1])


def dual_in_blocks(X, y, level, window, **options):
    """Likewise, but most steps change only bounds, so that HiGHS keeps its factorisation."""
    solver = _dual_of_quantile(X[:window], y[:window], level, options)
    for row in range(window, len(y) + 1):
        solver.run()
        yield np.negative(solver.getSolution().row_dual)
        if (oldest := (row - window) % BLOCK) == 0:
            if row > window:
                solver.deleteCols(BLOCK, np.arange(BLOCK, dtype=np.int32))
            _add_columns(solver, X[row : row + BLOCK], y[row : row + BLOCK], 0.0, 0.0)
        solver.changeColBounds(oldest, 0, 0)
        solver.changeColBounds(oldest + window, level - 1, level)


def primal_form(X, y, level, window, **options):
    """Likewise, on the usual form: an equality for each row, with a slack on either side."""
    solver, variables = new_solver(**options), X.shape[1]
    every, slacks = np.arange(variables, dtype=np.int32), np.int32([variables, variables + 1])
    solver.addVars(variables, np.full(variables, -INFINITY), np.full(variables, INFINITY))
    for row in range(len(y)):
        solver.addRow(y[row], y[row], variables, every, X[row])
        solver.addCol(level, 0, INFINITY, 1, [min(row, window)], [1.0])
        solver.addCol(1 - level, 0, INFINITY, 1, [min(row, window)], [-1.0])
        if row >= window:
            solver.deleteRows(1, every[:1])
            solver.deleteCols(2, slacks)
        if row >= window - 1:
            solver.run()
            yield solver.getSolution().col_value[:variables]


def _rolling(form, options, X, y, level, window):
    X, y = np.ascontiguousarray(X, float), np.asarray(y, float)
    return np.array(list(form(X, y, float(level), window, **options)))


# Each is called as `way(X, y, level, window)`, and is hot-started from one step to the next. It
# returns the coefficients (steps - window + 1, variables) of every full window.
ROLLING = {
    f"{form.__name__.replace('_', ' ')}, {name}": functools.partial(_rolling, form, options)
    for form in (dual_form, dual_in_blocks, primal_form)
    for name, options in OPTIONS.items()
}


def _cold(dual, options, costs, matrices, limits):
    solver, optima = new_solver(**options), []
    if dual:  # Minimise `limit @ y` over `y >= 0` with `-matrix.T @ y <= cost`.
        costs, matrices, limits = limits, -matrices.transpose(0, 2, 1), costs
    _, rows, variables = matrices.shape
    entries, starts, indices, _ = _dense(matrices[0].T)
    head = variables, rows, entries, int(highspy.MatrixFormat.kColwise), 1, 0.0
    bounds = np.zeros(variables), np.full(variables, INFINITY), np.full(rows, -INFINITY)
    continuous = np.zeros(variables, np.int32)
    for cost, matrix, limit in zip(costs, matrices, limits, strict=True):
        solver.passModel(*head, cost, *bounds, limit, starts, indices, matrix.T.ravel(), continuous)
        solver.run()
        optima.append(solver.getObjectiveValue())
    return np.negative(optima) if dual else np.array(optima)


# Each is called as `way(costs, matrices, limits)`, and returns each program's least `cost @ x`
# over `x >= 0` with `matrix @ x <= limit`. One solver object serves them all.
COLD = {
    f"{form} form, {name}": functools.partial(_cold, form == "dual", options)
    for form in ("primal", "dual")
    for name, options in OPTIONS.items()
}


def fastest(ways, *sample, rounds=3):
    """The name of the way that takes the least processor time on these arguments."""

    def took(name):
        start = time.process_time()
        ways[name](*sample)
        return time.process_time() - start

    times = [[took(name) for name in ways] for _ in range(rounds)]
    return list(ways)[np.min(times, 0).argmin()]
