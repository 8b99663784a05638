"""Solve many small linear programs, once or along a stream of rows, and differentiate them.

Every program has one form: minimise `cost @ x`, plus for each row

    below * max(0, b - a @ x) + above * max(0, a @ x - b),

with `x` between its bounds. An infinite slope makes a row a constraint.

`solve` and `linprog` solve a batch of programs. `simulate` slides a window of rows along each of
many streams, and restores the optimum in a few simplex pivots after each row. `init` and `step` do
that for one stream, one row at a time.

The solver is dense. It is meant for up to about a hundred variables and a thousand rows. For larger
or sparse programs, use HiGHS, as `scipy.optimize.linprog` does.
"""

from jaxcl.lp._program import Program, Rows, Status
from jaxcl.lp._solve import Solution, linprog, solve
from jaxcl.lp._streams import Run, compact, init, simulate, step
from jaxcl.lp.state import State
from jaxcl.lp.tableau import Basis

__all__ = [
    "Basis",
    "Program",
    "Rows",
    "Run",
    "Solution",
    "State",
    "Status",
    "compact",
    "init",
    "linprog",
    "simulate",
    "solve",
    "step",
]
