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
from benchmarks.common import awkward, h100, harness, lockstep
from benchmarks.common.users import MARGIN, ballots, streams
from jaxcl import ensemble, ist, oscl
from jaxcl._core.batching import lockstep_everywhere
from jaxcl._core.loops import ITERATIONS_PER_TEST
from jaxcl.ensemble._stream import PIECE

WINDOW, EXPERTS, PIVOTS = 100, 20, 4
COMPILED_USERS, COMPILED_STEPS, STEPS = 65_536, 256, 1024
TASKS, CLASSES, FEATURES, PAIRS, STARTS = 10, 10, 64, 45, 2


@functools.cache
def work(users, max_pivots, in_step):
    """Out of step, each user has already had a different number of rows."""
    had = np.random.default_rng(0).integers(0, 256, (users, 1)) * (not in_step)
    earlier = streams(users, 256, seed=0)
    state = ist.simulate(earlier, WINDOW, MARGIN, valid=np.arange(256) < had).state
    return lockstep.run(state, streams(users, STEPS), max_pivots)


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

    def program(function, *shapes, **options):
        given = [
            jax.ShapeDtypeStruct((COMPILED_USERS, COMPILED_STEPS, *s), np.int8) for s in shapes
        ]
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
    row = harness.table("Exactness", "of", "beside", "error", "allowed")
    for of, beside, error, allowed in [
        ("IST's worst objective", "HiGHS", (abs(losses - best) / best.clip(1)).max(), 1e-3),
        ("IST's flags", "none", np.count_nonzero(run.status), 0),
        ("the committee's median logit", "the CPU's", np.median(gaps), 1e-3),
        (
            "OSCL's mean loss",
            "the CPU's",
            abs(errors(*sweep) / on_the_cpu(errors, *sweep) - 1).mean(),
            1e-3,
        ),
    ]:
        row(of, beside, f"{error:.1e}", f"{allowed:g}")
        if not error <= allowed:
            raise RuntimeError(f"{of} is off by {error:.1e}")


def speed(arguments):
    agreement = streams(arguments.users, COMPILED_STEPS)
    row = harness.table(
        f"{arguments.users:,} users; {arguments.weightings:,} weightings of {PAIRS} pairs",
        *("work", "each second", "compile, s"),
    )

    def report(name, count, function, *given):
        call, compiling = harness.compiled(function, *jax.device_put(given))
        took = harness.race({name: call}, 2)[name]
        row(name, f"{count / took:,.0f}", f"{compiling:.0f}")

    rows, votes = arguments.users * COMPILED_STEPS, ballots(agreement, 2)
    report("rows of IST, 4 pivots", rows, lambda a: ist.simulate(a, max_pivots=PIVOTS), agreement)
    report("rows of IST, exact", rows, ist.simulate, agreement)
    committee = functools.partial(ensemble.simulate, classes=2, max_pivots=PIVOTS)
    report("rows of the committee, 4 pivots", rows, committee, *votes)
    sweep = jax.vmap(oscl.optimize, (None, 0)), *sweep_problem(arguments.weightings)
    report("problems of OSCL", arguments.weightings * PAIRS, *sweep)


def rules(arguments):
    rules_speed.main(SimpleNamespace(points=max(arguments.weightings // 4, 1), features=128))


PARTS = {part.__name__: part for part in (masks, counts, exactness, speed, rules)}


def main(arguments):
    parts = arguments.parts
    if parts == list(PARTS):
        parts = parts[:2] if jax.default_backend() == "cpu" else parts[2:]
    for part in parts:
        # Asked for on a CPU, a device's parts run the device's programs.
        with lockstep_everywhere(part in ("exactness", "speed")):
            PARTS[part](arguments)


if __name__ == "__main__":
    quick = {"lanes": 128, "users": 256, "weightings": 4}
    harness.run(
        main, quick=quick, lanes=512, users=COMPILED_USERS, weightings=256, parts=list(PARTS)
    )
