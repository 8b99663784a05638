"""The programs for accelerators: counted without a device, or checked and timed on one.

Counting kernels needs `jax[cuda12]` installed, and `JAX_PLATFORMS=cpu`. Counts are not speeds.
"""

import functools
import importlib.util
from types import SimpleNamespace

import jax
import numpy as np
import scipy.optimize

from benchmarks import rules_speed
from benchmarks.common import awkward, awkward_programs, h100, harness, lockstep, programs
from benchmarks.common.users import MARGIN, ballots, streams
from jaxcl import ensemble, ist, lp, oscl
from jaxcl._core.batching import lockstep_everywhere
from jaxcl._core.loops import ITERATIONS_PER_TEST
from jaxcl.ensemble._stream import PIECE

WINDOW, EXPERTS, PIVOTS = 100, 20, 4
COMPILED_USERS, COMPILED_STEPS, STEPS = 65_536, 256, 1024
VARIABLES, DAYS = 5, 56  # of a rolling quantile regression
TASKS, CLASSES, FEATURES, PAIRS, STARTS = 10, 10, 64, 45, 2


@functools.cache
def work(users, max_pivots, in_step):
    """Out of step, each user has already had a different number of rows."""
    had = np.random.default_rng(0).integers(0, 256, (users, 1)) * (not in_step)
    earlier = streams(users, 256, seed=0)
    state = ist.simulate(earlier, WINDOW, MARGIN, valid=np.arange(256) < had).state
    return lockstep.run(state, streams(users, STEPS), max_pivots)


def quantile_rows(count, steps, variables=VARIABLES):
    """Streams of Gaussian rows, at levels from 0.1 to 0.9."""
    X, y = programs.gaussian_regressions(count, steps, variables)
    levels = np.linspace(0.1, 0.9, count)[:, None].repeat(steps, 1)
    return lp.Rows(*(field.astype(np.float32) for field in (X, y, levels, 1 - levels)))


def rolling(rows, window=DAYS):
    return lp.simulate(lp.Program(np.zeros(rows.a.shape[2])), rows, window)


@functools.cache
def quantile_work(count):
    return lockstep.run_programs(
        rolling(quantile_rows(count, DAYS)).state, quantile_rows(count, STEPS)
    )


def masks(arguments):
    row = harness.table(
        f"The lock-step program, run here for {arguments.lanes:,} users and {STEPS:,} rows",
        *("pivots", "users", "useful masked pivots, %", "masked rebuilds for each user"),
    )
    for max_pivots in (None, PIVOTS):
        for in_step in (True, False):
            done = work(arguments.lanes, max_pivots, in_step)
            names = max_pivots or "exact", "in step" if in_step else "out of step"
            row(*names, harness.percent(done.useful, 0), f"{done.rebuilds:.1f}")
    done = quantile_work(arguments.lanes)
    row("exact quantiles", "in step", harness.percent(done.useful, 0), f"{done.rebuilds:.1f}")


def sweep_problem(weightings):
    random = np.random.default_rng(0)
    means = random.normal(size=(CLASSES, FEATURES)) + random.normal(size=(TASKS, CLASSES, FEATURES))
    covariances = np.broadcast_to(np.eye(FEATURES), (TASKS, CLASSES, FEATURES, FEATURES))
    problem = oscl.population(0.15 * means, covariances, np.full((TASKS, CLASSES), 100))
    return problem, random.dirichlet(np.ones(TASKS), weightings).astype(np.float32)


def counts(arguments):
    if not importlib.util.find_spec("jax_plugins"):
        print('\nTo count kernels, install "jax[cuda12]": it needs no GPU, but 6 GB.')
        return
    row = harness.table(
        f"Compiled for an H100: {COMPILED_USERS:,} users, {EXPERTS} experts, window {WINDOW}",
        *("one", "kernels", "KiB for each user or start", "waits for the host"),
    )

    def report(name, cost, units, lanes=COMPILED_USERS):
        kernels, size, waits = (cost[key] / units for key in ("kernels", "bytes", "waits"))
        row(name, f"{kernels:.0f}", f"{size / lanes / 1024:.0f}", f"{waits:.2f}")

    def program(function, *shapes, dtype=np.int8, **options):
        given = [jax.ShapeDtypeStruct((COMPILED_USERS, COMPILED_STEPS, *s), dtype) for s in shapes]
        return h100.loops(h100.compile_text(functools.partial(function, **options), *given))

    def paced(loops, done, rows_per_call=COMPILED_STEPS):
        """Blocks and rebuilds come as often as in the run. No rebuilt tableau is infeasible."""
        blocks = done.blocks * rows_per_call / STEPS
        return loops.cost(blocks, done.rounds / done.blocks), COMPILED_STEPS

    budgeted = program(ist.simulate, [EXPERTS], max_pivots=PIVOTS)
    in_step, out_of_step = (work(arguments.lanes, PIVOTS, each) for each in (True, False))
    report("row of IST, 4 pivots", *paced(budgeted, in_step))
    report("the same, users out of step", *paced(budgeted, out_of_step))
    exact = program(ist.simulate, [EXPERTS])
    report("row of IST, exact", *paced(exact, work(arguments.lanes, None, True)))
    committee = program(ensemble.simulate, [EXPERTS], [], classes=2, max_pivots=PIVOTS)
    report("row of the committee, 4 pivots", *paced(committee, in_step, PIECE))
    regression = program(
        lambda *fields: rolling(lp.Rows(*fields)), [VARIABLES], [], [], [], dtype="f4"
    )
    name = f"row of a quantile, exact, {VARIABLES} variables, window {DAYS}"
    report(name, *paced(regression, quantile_work(arguments.lanes)))

    problem, weights = sweep_problem(256)
    sweep = h100.loops(h100.compile_text(jax.vmap(oscl.optimize, (None, 0)), problem, weights))
    cost = max((loop.cost() for loop in sweep.inside), key=lambda cost: cost["kernels"])
    cost["waits"] += 1  # the loop's own test
    report("step of OSCL, 10 tasks", cost, ITERATIONS_PER_TEST, len(weights) * PAIRS * STARTS)


def least_loss(rows):
    """By SciPy, since a machine with an accelerator may lack highspy."""
    count = len(rows)
    cost, total = np.r_[np.zeros(EXPERTS), np.ones(count)], np.r_[np.ones(EXPERTS), np.zeros(count)]
    bounds = -np.c_[rows, np.eye(count)], np.full(count, -MARGIN)
    return scipy.optimize.linprog(cost, *bounds, [total], 1).fun


def on_the_cpu(function, *arguments):
    with jax.default_device(jax.devices("cpu")[0]), lockstep_everywhere(False):
        return jax.device_get(function(*jax.device_get(arguments)))


def check(*comparisons):
    row = harness.table("Exactness", "of", "beside", "error", "allowed")
    for of, beside, error, allowed in comparisons:
        row(of, beside, f"{error:.1e}", f"{allowed:g}")
    if failed := [of for of, _, error, allowed in comparisons if not error <= allowed]:
        raise RuntimeError(f"too far off: {'; '.join(failed)}")


def rates(title):
    """Start a table, and return the function that times some work and prints its row."""
    row = harness.table(title, "work", "each second", "compile, s")

    def report(name, count, function, *given):
        call, compiling = harness.compiled(function, *jax.device_put(given))
        took = harness.race({name: call}, 2)[name]
        row(name, f"{count / took:,.0f}", f"{compiling:.0f}")
        return call()

    return report


def exactness(_):
    random = np.random.default_rng(0)
    kinds = np.array(list(awkward.streams(random, STEPS, EXPERTS).values()), np.float32)
    run = jax.device_get(ist.simulate(kinds, WINDOW, MARGIN))
    best = np.array([least_loss(rows) for rows in kinds[:, -WINDOW:]])
    losses = [
        awkward.loss(*each)
        for each in zip(kinds[:, -WINDOW:], [MARGIN] * 16, run.weights, strict=True)
    ]

    # With soft votes nearly every optimum is unique, so paths can be compared.
    votes, y = random.dirichlet([1, 1], (16, 200, EXPERTS)), random.integers(0, 2, (16, 200))
    committee = jax.jit(lambda votes, y: ensemble.simulate(votes, y, 2).logits)
    gaps = np.abs(committee(votes, y) - on_the_cpu(committee, votes, y))

    @jax.jit
    def errors(problem, weights):
        return oscl.error(problem, oscl.optimize(problem, weights[0]).labels) @ weights[0]

    sweep = sweep_problem(1)
    check(
        ("IST's worst objective", "HiGHS", (abs(losses - best) / best.clip(1)).max(), 1e-3),
        ("IST's flags", "none", np.count_nonzero(run.status), 0),
        ("the committee's median logit", "the CPU's", np.median(gaps), 1e-3),
        (
            "OSCL's mean loss",
            "the CPU's",
            abs(errors(*sweep) / on_the_cpu(errors, *sweep) - 1).mean(),
            1e-3,
        ),
    )


def speed(arguments):
    agreement = streams(arguments.users, COMPILED_STEPS)
    report = rates(
        f"{arguments.users:,} users; {arguments.weightings:,} weightings of {PAIRS} pairs"
    )
    rows, votes = arguments.users * COMPILED_STEPS, ballots(agreement, 2)
    report("rows of IST, 4 pivots", rows, lambda a: ist.simulate(a, max_pivots=PIVOTS), agreement)
    report("rows of IST, exact", rows, ist.simulate, agreement)
    committee = functools.partial(ensemble.simulate, classes=2, max_pivots=PIVOTS)
    report("rows of the committee, 4 pivots", rows, committee, *votes)
    sweep = jax.vmap(oscl.optimize, (None, 0)), *sweep_problem(arguments.weightings)
    report("problems of OSCL", arguments.weightings * PAIRS, *sweep)


def lp_exactness(_):
    drawn = [awkward_programs.draw(kind, 32) for kind in awkward_programs.KINDS]
    batch, optima = jax.tree.map(lambda *leaves: np.concatenate(leaves), *drawn)
    scaled, x_units, units = awkward_programs.in_other_units(batch, powers=6)

    def total(b):
        done = lp.solve(scaled._replace(b=b).program())
        return done.objective.sum(where=done.status == 0), done

    gradient, done = jax.device_get(jax.jit(jax.grad(total, has_aux=True))(scaled.b))
    errors = programs.errors(batch, optima, done.x / x_units, done.objective / units)
    # The objective is a sum of duals times b, so that is the scale on which they are compared.
    gaps, sizes = (abs(each * scaled.b).sum(1) for each in (gradient - done.duals, done.duals))
    gaps = (gaps / np.maximum(sizes, units))[done.status == 0]

    fixed, rows = awkward_programs.streams(STEPS, DAYS)
    run = jax.device_get(lp.simulate(fixed.program(), rows, DAYS, snapshots_every=32))
    wrong, worst = np.count_nonzero(done.status != programs.statuses(optima)), [0]
    for stream, snapshot in np.ndindex(run.snapshots.shape[:2]):
        step = 32 * snapshot + 31
        program = awkward_programs.in_window(fixed, rows, stream, step, DAYS)
        optimum = programs.optimum(program)
        wrong += run.statuses[stream, step] != programs.statuses(optimum)
        if np.isfinite(optimum):
            worst.append(programs.error(program, optimum, run.snapshots[stream, snapshot]))
    check(
        (f"the worst of {len(optima)} badly scaled programs", "HiGHS", errors.max(), 1e-3),
        ("their objectives' gradients in b", "their duals", gaps.max(), 1e-3),
        (f"the worst window of {len(run.x)} awkward streams", "HiGHS", np.max(worst), 1e-3),
        ("the statuses of both", "HiGHS", wrong, 0),
    )


def lp_speed(arguments):
    count = arguments.users
    report = rates(f"Up to {count:,} linear programs at once")
    results = []
    for many, steps, variables, window in [
        (count, 256, VARIABLES, DAYS),
        (count // 16, 512, 20, 250),
    ]:
        name = f"rows of {many:,} quantiles, {variables} variables, window {window}"
        rows = quantile_rows(many, steps, variables)
        results.append(report(name, many * steps, functools.partial(rolling, window=window), rows))
    dense = programs.dense(count // 2, 40, 20, from_zero=True)
    name = f"of {count // 2:,} dense programs, 20 variables and 40 rows"
    results.append(report(name, count // 2, lp.linprog, *dense))
    flagged = np.concatenate([result.status for result in results]) != 0
    check(("the share of those with a flag", "none", flagged.mean(), 1e-3))


def rules(arguments):
    rules_speed.main(SimpleNamespace(points=max(arguments.weightings // 4, 1), features=128))


PARTS = {
    part.__name__: part for part in (masks, counts, exactness, speed, lp_exactness, lp_speed, rules)
}


def main(arguments):
    parts = arguments.parts
    if parts == list(PARTS):
        parts = parts[:2] if jax.default_backend() == "cpu" else parts[2:]
    for part in parts:
        # Asked for on a CPU, a device's parts run the device's programs.
        with lockstep_everywhere(part.endswith(("exactness", "speed"))):
            PARTS[part](arguments)


if __name__ == "__main__":
    quick = {"lanes": 128, "users": 256, "weightings": 4}
    harness.run(
        main, quick=quick, lanes=512, users=COMPILED_USERS, weightings=256, parts=list(PARTS)
    )
