"""`jaxcl.lp` on one core: its speed beside other solvers, and its answers on published programs."""

import functools
import warnings

import jax
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks import ist_speed
from benchmarks.common import harness, highs_peers, prices, programs
from jaxcl import lp

LEVELS = np.arange(1, 10) / 10  # Each stream has its own.
SAMPLE = 100  # updates or programs on which HiGHS's set-ups are compared
ALLOWED = 1e-3  # the worst relative error that status 0 may have in float32
# Variables, rows, and whether x = 0 is feasible.
COLD = [(20, 40, True), (20, 40, False), (5, 10, False), (50, 100, False), (200, 400, False)]


def regressions(folder):
    """For each name and window: X (streams, steps, variables), with an intercept, and y."""
    forecasts, y, _ = prices.load(folder)
    hours = np.linspace(0, 23, len(LEVELS)).astype(int)
    priced = prices.with_intercept(forecasts[hours]), y[hours]
    gaussian = programs.gaussian_regressions(len(LEVELS), 1250, 20)
    return {("prices", 56): priced, ("prices", 365): priced, ("Gaussian", 250): gaussian}


def window_losses(X, y, level, window, coefficients):
    """The pinball loss of each full window of one stream, at that window's coefficients."""
    fitted = np.einsum("svw,sv->sw", sliding_window_view(X, window, 0), coefficients)
    errors = sliding_window_view(y, window) - fitted
    return np.maximum(level * errors, (level - 1) * errors).sum(1)


def checked(error):
    if not error <= ALLOWED:
        raise RuntimeError(f"an answer with status 0 is off by {error:.1e}")
    return f"{error:.0e}"


def follow(X, y, window):
    """A compiled call on the rows after each stream's first window, and its compiling time."""

    def simulate(state, X, y, valid):
        rows = lp.Rows(X, y, LEVELS[:, None], 1 - LEVELS[:, None])
        return lp.simulate(None, rows, valid=valid, state=state, snapshots_every=1)

    state = jax.vmap(lambda _: lp.init(lp.Program(np.zeros(X.shape[2])), window))(LEVELS)
    steps = np.arange(y.shape[1] - window)
    later = jax.device_put((X[:, window:], y[:, window:], steps >= 0))
    compiling, program = harness.seconds(lambda: jax.jit(simulate).lower(state, *later).compile())
    state = program(state, X[:, steps], y[:, steps], steps < window).state
    return functools.partial(program, state, *later), compiling


def rolling(arguments):
    row = harness.table(
        "Rolling quantile regression at nine levels, float32; µs for an update of a full window",
        *("data, variables, window", "best HiGHS, hot-started", "its µs", "µs", "ratio"),
        *("mean pivots", "flagged", "worst error", "compile, s"),
    )
    for (name, window), (X, y) in regressions(arguments.data).items():
        call, compiling = follow(X, y, window)
        run, sample = jax.device_get(call()), slice(window + SAMPLE)
        best = highs_peers.fastest(highs_peers.ROLLING, X[2, sample], y[2, sample], 0.3, window)
        ours, theirs, worst = [], [], 0
        for stream, level in enumerate(LEVELS):  # in turns, so that both meet the same noise
            given = X[stream, 1:], y[stream, 1:], level, window
            took, exact = harness.seconds(highs_peers.ROLLING[best], *given)
            theirs.append(took / len(exact))
            ours.append(harness.seconds(call)[0] / run.pivots.size)
            excess = window_losses(*given, run.snapshots[stream]) / window_losses(*given, exact) - 1
            worst = max(worst, abs(excess[run.statuses[stream] == 0]).max(initial=0))
        ours, theirs = 1e6 * np.mean([ours, theirs], 1)
        row(
            *(f"{name}, {X.shape[2]}, {window}", best, f"{theirs:.0f}", f"{ours:.2f}"),
            *(f"{theirs / ours:.0f}x", f"{run.pivots.mean():.1f}", np.count_nonzero(run.statuses)),
            *(checked(worst), f"{compiling:.1f}"),
        )


def cold(arguments):
    row = harness.table(
        "Dense programs from nothing, float32; µs for a program",
        *("programs", "variables, rows", "x = 0 is feasible", "best HiGHS", "its µs", "µs"),
        *("ratio", "mean pivots", "flagged", "worst error", "compile, s"),
    )
    for variables, rows, from_zero in COLD[: arguments.sizes]:
        count = min(1000, 800_000 // (variables * rows))
        given = programs.dense(count, rows, variables, from_zero)
        jax.clear_caches()  # Or a shape that came before would seem to compile in no time.
        call, compiling = harness.compiled(lp.linprog, *jax.device_put(given))
        best = highs_peers.fastest(highs_peers.COLD, *(x[: max(count // 20, 1)] for x in given))
        peer = functools.partial(highs_peers.COLD[best], *given)
        ours, theirs = harness.race({"ours": call, "HiGHS": peer}).values()
        done, optima = jax.device_get(call()), peer()
        errors = (abs(done.objective - optima) / abs(optima).clip(1))[done.status == 0]
        row(
            *(f"{count:,}", f"{variables}, {rows}", "yes" if from_zero else "no", best),
            *(f"{1e6 * theirs / count:,.0f}", f"{1e6 * ours / count:,.1f}"),
            *(f"{theirs / ours:.1f}x", f"{done.pivots.mean():.0f}", np.count_nonzero(done.status)),
            *(checked(errors.max(initial=0)), f"{compiling:.1f}"),
        )


def ist(_):
    ist_speed.against_highs()


def refits(arguments):
    """Neither statsmodels nor scikit-learn has a hot start, so each fits every window afresh."""
    from sklearn.linear_model import QuantileRegressor
    from statsmodels.regression.quantile_regression import QuantReg

    def with_scikit_learn(X, y, level):
        return QuantileRegressor(quantile=level, alpha=0, fit_intercept=False).fit(X, y).coef_

    peers = {
        "statsmodels": lambda X, y, level: QuantReg(y, X).fit(level).params,
        "scikit-learn": with_scikit_learn,
    }
    row = harness.table(
        "Rolling quantile regression by fitting each window, float64",
        *("data, variables, window", "peer", "its µs", "ratio", "its worst error"),
    )
    warnings.filterwarnings("ignore", "Maximum number of iterations")  # The error shows the effect.
    for (name, window), (X, y) in regressions(arguments.data).items():
        call, _ = follow(X, y, window)
        windows = [
            (X[stream, end - window : end], y[stream, end - window : end], level)
            for stream, level in enumerate(LEVELS)
            for end in np.linspace(window, y.shape[1], 4, dtype=int)
        ]
        exact = highs_peers.ROLLING["dual form, dual simplex"]
        optima = [window_losses(*each, window, exact(*each, window)) for each in windows]
        for peer, fit in peers.items():
            ours = harness.race({name: call})[name] / call().pivots.size
            times, fits = zip(*(harness.seconds(fit, *each) for each in windows), strict=True)
            losses = [window_losses(*a, window, [x]) for a, x in zip(windows, fits, strict=True)]
            row(
                *(f"{name}, {X.shape[2]}, {window}", peer, f"{1e6 * np.mean(times):,.0f}"),
                *(f"{np.mean(times) / ours:,.0f}x", f"{np.divide(losses, optima).max() - 1:.0e}"),
            )


def jax_solvers(_):
    import linrax
    import mpax

    def with_mpax(c, A, b):
        bounds = np.zeros(len(c)), np.full(len(c), np.inf)
        program = mpax.create_lp(c, A[:0], b[:0], -A, -b, *bounds, use_sparse_matrix=False)
        solver = mpax.r2HPDHG(eps_abs=1e-4, eps_rel=1e-4, iteration_limit=20_000)
        return solver.optimize(program).primal_solution

    solvers = {
        "jaxcl": lambda c, A, b: lp.linprog(c, A, b).x,
        "linrax": lambda c, A, b: linrax.linprog(c, A, b)[0].x,
        "MPAX": with_mpax,
    }
    given = programs.dense(100, 40, 20, from_zero=True)
    optima = highs_peers.COLD["dual form, dual simplex"](*given)
    row = harness.table(
        "100 dense programs under vmap, 20 variables and 40 rows, float64",
        *("solver", "µs for a program", "ratio", "worst error", "compile, s"),
    )
    with jax.enable_x64():
        calls = {name: harness.compiled(jax.vmap(each), *given) for name, each in solvers.items()}
        times = harness.race({name: call for name, (call, _) in calls.items()}, 2)
        for name, (call, compiling) in calls.items():
            errors = abs((given[0] * np.asarray(call())).sum(1) - optima) / abs(optima).clip(1)
            row(
                *(name, f"{1e6 * times[name] / len(optima):,.0f}"),
                *(
                    f"{times[name] / times['jaxcl']:.0f}x",
                    f"{errors.max():.0e}",
                    f"{compiling:.1f}",
                ),
            )


def published(arguments):
    row = harness.table(
        "The HiGHS project's test programs: relative error, or the status if it is not 0",
        *("program", "variables, rows", "HiGHS", "float64", "pivots", "float32", "pivots"),
    )
    wrong = []
    for name, (program, optimum) in programs.published(arguments.data).items():
        if len(program.cost) > arguments.most_variables:
            continue
        cells, expected = [], programs.statuses(optimum)
        for x64, allowed in [(True, 1e-6), (False, ALLOWED)]:
            with jax.enable_x64(x64):
                done = jax.device_get(lp.solve(program.program()))
            status = lp.Status(int(done.status))
            error = programs.error(program, optimum, done.x, done.objective)
            cells += [status.name.lower() if status else f"{error:.0e}", done.pivots]
            # Float32 may say that it could not solve a program. It may not say anything false.
            gave_up = not x64 and status & (lp.Status.STALLED | lp.Status.INACCURATE)
            if not (gave_up or (status == expected and error <= allowed)):
                wrong.append(name)
        answer = "infeasible" if expected else f"{optimum:.6g}"
        row(name, f"{len(program.cost)}, {len(program.b)}", answer, *cells)
    if wrong:
        raise RuntimeError(f"wrong answers for {', '.join(wrong)}")


PARTS = {part.__name__: part for part in (rolling, cold, ist, refits, jax_solvers, published)}


def main(arguments):
    jax.config.update("jax_enable_compilation_cache", False)  # It would hide the compiling times.
    for part in arguments.parts:
        PARTS[part](arguments)


if __name__ == "__main__":
    quick = {"parts": ["rolling", "cold", "published"], "sizes": 2, "most_variables": 40}
    defaults = {"parts": list(PARTS), "sizes": len(COLD), "most_variables": 1000}
    harness.run(main, quick=quick, one_core=True, **defaults)
