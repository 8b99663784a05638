"""Linear programs as NumPy arrays, with their optima by the HiGHS that is in SciPy.

Nothing here needs highspy, which a machine with an accelerator may lack.
"""

from typing import NamedTuple

import numpy as np
import scipy.optimize
from numpy import inf

from jaxcl import datasets, lp

TIGHT = {"primal_feasibility_tolerance": 1e-9, "dual_feasibility_tolerance": 1e-9}
# The slopes, below and above, of each kind of constraint.
AT_MOST, AT_LEAST, EQUAL = (0, inf), (inf, 0), (inf, inf)


class Arrays(NamedTuple):
    """A program as NumPy arrays of full shape, or a batch of programs."""

    cost: np.ndarray
    a: np.ndarray
    b: np.ndarray
    below: np.ndarray
    above: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    def program(self):
        rows = lp.Rows(self.a, self.b, self.below, self.above)
        return lp.Program(self.cost, rows, self.lower, self.upper)

    def astype(self, dtype):
        return Arrays(*(np.array(field, dtype) for field in self))

    def at(self, index):
        return Arrays(*(field[index] for field in self))

    def with_rows(self, a, b, below, above):
        more = a, *(np.broadcast_to(field, len(a)) for field in (b, below, above))
        return Arrays(self.cost, *map(np.concatenate, zip(self[1:5], more, strict=True)), *self[5:])

    def padded(self, rows, variables):
        """The same program, with more rows and variables that change nothing."""
        down, across = (0, rows - len(self.b)), (0, variables - len(self.cost))
        widths = [across], [down, across], *[[down]] * 3, [across], [across]
        return Arrays(*map(np.pad, self, widths))


def without_rows(cost, lower=-inf, upper=inf):
    cost, lower, upper = np.array(np.broadcast_arrays(cost, lower, upper), float)
    return Arrays(cost, np.zeros((0, len(cost))), *np.zeros((3, 0)), lower, upper)


def stack(programs):
    return Arrays(*map(np.stack, zip(*programs, strict=True)))


def optimum(program):
    """One program's least objective: `inf` if it is infeasible, and `-inf` if it is unbounded."""
    cost, a, b, below, above, lower, upper = program.astype(float)
    # Each row has a slack on either side, which is held at zero where that side is a constraint.
    slopes, slacks = np.r_[below, above], np.c_[np.eye(len(b)), -np.eye(len(b))]
    costs = np.r_[cost, np.where(slopes == inf, 0, slopes)]
    bounds = np.c_[
        np.r_[lower, np.zeros(len(slopes))], np.r_[upper, np.where(slopes == inf, 0, inf)]
    ]

    def solve(costs):
        options = TIGHT | {"presolve": False}
        return scipy.optimize.linprog(
            costs, None, None, np.c_[a, slacks], b, bounds, options=options
        )

    if (result := solve(costs)).success:
        return result.fun
    if solve(0 * costs).status == 2:
        return inf
    if result.status != 3:
        raise RuntimeError(result.message)
    return -inf


def statuses(optima):
    """The status that belongs to each optimum."""
    return np.select([optima == inf, optima == -inf], [lp.Status.INFEASIBLE, lp.Status.UNBOUNDED])


def error(program, optimum, x, objective=None):
    """How far an answer to one program is from optimal, in float64.

    That is the worst of the reported objective's error, the error of the objective at `x`, and any
    breach of a constraint. They are relative to the optimum and to that constraint's terms, or to
    1 if that is larger.
    """
    if np.isinf(optimum):
        return 0.0 if objective == optimum else inf
    cost, a, b, below, above, lower, upper = program.astype(float)
    x = np.asarray(x, float)
    excess = a @ x - b
    slope = np.where(excess > 0, above, below)
    hard = slope == inf
    loss = slope[~hard] @ abs(excess[~hard])
    objectives = np.array([cost @ x + loss, optimum if objective is None else objective])
    # An optimum of zero may be what is left of large terms, which no solver can cancel exactly.
    gaps = abs(objectives - optimum) / max(abs(optimum), 1, 1e-3 * slope[~hard] @ abs(b[~hard]))
    breaches = (abs(excess) / np.maximum(abs(a) @ abs(x), 1))[hard]
    outside = np.maximum(lower - x, x - upper) / np.maximum(abs(x), 1)
    return np.max(np.r_[gaps, breaches, outside])


def errors(programs, optima, x, objectives):
    """The `error` of each answer to a batch."""
    answers = zip(optima, np.asarray(x), np.asarray(objectives), strict=True)
    return np.array([error(programs.at(index), *answer) for index, answer in enumerate(answers)])


def dense(count, rows, variables, from_zero):
    """The arguments `c`, `A_ub` and `b_ub` of some Gaussian programs, which all have an optimum."""
    random = np.random.default_rng(0)
    A = random.normal(size=(count, rows, variables))
    A[:, 0] = abs(A[:, 0])  # This row bounds every variable.
    inside = random.random((count, 1, variables)) * (not from_zero)
    b = (A * inside).sum(2) + random.uniform(0.5, 1.5, (count, rows))
    return random.normal(size=(count, variables)), A, b


def gaussian_regressions(streams, steps, variables):
    """X (streams, steps, variables), whose first column is ones, and y (streams, steps)."""
    random = np.random.default_rng(0)
    X = random.normal(size=(streams, steps, variables))
    X[..., 0] = 1
    return X, X @ random.normal(size=variables) + random.normal(size=(streams, steps))


def published(folder=None):
    """The HiGHS project's test programs by name, smallest first, each with its optimum."""
    place, found = datasets.locate(folder, "programs"), {}
    for path in place.glob("*.npz"):
        with np.load(path) as saved:
            a, least, most = saved["A"], saved["row_lower"], saved["row_upper"]
            program = without_rows(saved["c"], saved["lower"], saved["upper"])
            for b, slopes, used in [
                (least, EQUAL, least == most),
                (least, AT_LEAST, (least > -inf) & (least < most)),
                (most, AT_MOST, (most < inf) & (least < most)),
            ]:
                program = program.with_rows(a[used], b[used], *slopes)
            found[path.stem] = program, float(saved["optimum"])
    if not found:
        raise FileNotFoundError(
            f"{place} holds no programs. Save instances from https://github.com/ERGO-Code/HiGHS "
            "there with numpy.savez: c, A (dense), row_lower, row_upper, lower, upper and optimum."
        )
    return dict(sorted(found.items(), key=lambda item: item[1][0].a.size))
