"""HiGHS on IST's sliding-window program: cold, as an oracle, and hot-started, as the peer."""

import time

import highspy
import numpy as np

INFINITY = highspy.kHighsInf
DUAL_SIMPLEX, PRIMAL_SIMPLEX = 1, 4


def new_solver(**options):
    """A silent solver. Presolve only slows programs as small as these."""
    solver = highspy.Highs()
    for name, value in {"output_flag": False, "presolve": "off", **options}.items():
        solver.setOptionValue(name, value)
    return solver


class DualForm:
    """Maximise `margins . y - t` over `0 <= y <= 1` with `A' y <= t`: a column for each row."""

    def __init__(self, experts, **options):
        self.solver = new_solver(**options)
        self.every = np.arange(experts, dtype=np.int32)
        self.oldest = np.array([1], np.int32)
        for _ in range(experts):
            self.solver.addRow(-INFINITY, 0, 0, [], [])
        self.solver.addCol(1, -INFINITY, INFINITY, experts, self.every, -np.ones(experts))

    def add(self, row, margin):
        self.solver.addCol(-margin, 0, 1, len(row), self.every, row)

    def delete(self):
        self.solver.deleteCols(1, self.oldest)

    def objective(self):
        return -self.solver.getObjectiveValue()


class PrimalForm:
    """Minimise the sum of slacks with `A a + slack >= margins`: a row and a slack for each row."""

    def __init__(self, experts, **options):
        self.solver = new_solver(**options)
        self.every = np.arange(experts, dtype=np.int32)
        self.oldest = np.array([1], np.int32), np.array([experts], np.int32)
        self.solver.addVars(experts, np.zeros(experts), np.full(experts, INFINITY))
        self.solver.addRow(1, 1, experts, self.every, np.ones(experts))

    def add(self, row, margin):
        self.solver.addRow(margin, INFINITY, len(row), self.every, row)
        self.solver.addCol(1, 0, INFINITY, 1, [self.solver.getNumRow() - 1], [1.0])

    def delete(self):
        self.solver.deleteRows(1, self.oldest[0])
        self.solver.deleteCols(1, self.oldest[1])

    def objective(self):
        return self.solver.getObjectiveValue()


def optimum(agreement, margin):
    """The least loss on these rows, solved from nothing at HiGHS's tightest tolerances."""
    program = DualForm(
        agreement.shape[1],
        primal_feasibility_tolerance=1e-10,
        dual_feasibility_tolerance=1e-10,
        small_matrix_value=1e-12,
    )
    margins = np.broadcast_to(np.asarray(margin, float), len(agreement))
    for row, row_margin in zip(np.asarray(agreement, float), margins, strict=True):
        program.add(row, row_margin)
    program.solver.run()
    if program.solver.getModelStatus() != highspy.HighsModelStatus.kOptimal:
        raise RuntimeError(f"HiGHS ended with {program.solver.getModelStatus()}")
    return program.objective()


def slide(form, strategy, stream, window, margin):
    """Follow one stream, hot-started.

    Returns the last objective and the seconds for each step on a full window: in all, and inside
    the solver by its own clock, which leaves out Python and the changes to the model.
    """
    program = form(stream.shape[1], simplex_strategy=strategy)
    rows = np.asarray(stream, float)
    for row in rows[:window]:
        program.add(row, margin)
    program.solver.run()
    start, inside = time.perf_counter(), program.solver.getRunTime()
    for row in rows[window:]:
        program.add(row, margin)
        program.delete()
        program.solver.run()
    seconds = np.array([time.perf_counter() - start, program.solver.getRunTime() - inside])
    return program.objective(), *(seconds / len(rows[window:]))


VARIANTS = {
    "dual form, dual simplex": (DualForm, DUAL_SIMPLEX),
    "dual form, primal simplex": (DualForm, PRIMAL_SIMPLEX),
    "primal form, dual simplex": (PrimalForm, DUAL_SIMPLEX),
    "primal form, primal simplex": (PrimalForm, PRIMAL_SIMPLEX),
}
