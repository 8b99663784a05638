"""The IST paper's five simulation figures and HAR comparison, beside equal weights and Hedge."""

import functools

import jax
import numpy as np

from benchmarks import har
from benchmarks.common import harness
from jaxcl import ist, plots
from jaxcl.evaluation import baselines, mistakes, simulations

STEPS, WINDOW, PIVOTS = 1000, 100, 4
BETAS = (0.25, 0.5, 0.9, 0.95, 0.97, 0.98, 0.99, 0.995)
THRESHOLDS = np.arange(1, 8)


def tableau(offline, margin, threshold=None, method="published"):
    """A function from agreements, and a state to go on from, to a run of IST or Fast-IST."""
    gate = None if threshold is None else ist.Gate(10, threshold)
    start = ist.init(
        offline.shape[1], WINDOW, method=method, gate=gate, offline=offline, margin=margin
    )
    budget = None if gate is None else PIVOTS
    return lambda agreement, state=start: ist.simulate(
        agreement, margin=margin, max_pivots=budget, state=state
    )


def in_tens(method, agreement):
    """Scores (users, steps), and weights (tens, users, experts) after every ten rows."""
    runs = [method(agreement[:, :10])]
    for first in range(10, agreement.shape[1], 10):
        runs.append(method(agreement[:, first : first + 10], runs[-1].state))
    return np.hstack([run.scores for run in runs]), np.array([run.weights for run in runs])


def main(arguments):
    offline, agreement, _ = simulations.shifted_users(jax.random.key(0), arguments.users, STEPS)
    methods = {
        f"{name}, margin {margin:g}": tableau(offline, margin, threshold)
        for margin in (0.0, 0.3)
        for name, threshold in {"IST": None, "Fast-IST": 2}.items()
    }
    scores, weights = {"equal weights": baselines.fixed(agreement)}, {}
    for name, method in methods.items():
        scores[name], weights[name] = in_tens(method, agreement)
    best = min(BETAS, key=lambda beta: mistakes(baselines.hedge(agreement, beta)).mean())
    wrong = (np.asarray(agreement) < 0).cumsum(1)[:, 9::10].swapaxes(0, 1)
    for beta in (0.25, 0.5, best):
        scores[f"Hedge, β = {beta}"] = baselines.hedge(agreement, beta)
        weights[f"Hedge, β = {beta}"] = jax.nn.softmax(np.log(beta) * wrong)

    pivots, by_threshold, settling = harness.panels(3)
    exact = {name: methods[name] for name in methods if name.startswith("IST")}
    row = harness.table("Pivots for an exact update", "method", "mean", "99th percentile", "most")
    for name, method in exact.items():
        counts = np.ravel(method(agreement).pivots)
        pivots.hist(
            counts, np.arange(32) - 0.5, density=True, histtype="step", log=True, label=name
        )
        row(name, f"{counts.mean():.1f}", int(np.quantile(counts, 0.99)), counts.max())
    pivots.set(xlabel="pivots for an exact update", ylabel="share of updates")

    row = harness.table(
        "Fast-IST's accuracy on rows 101 to 200, %",
        "margin",
        *(f"T = {each}" for each in THRESHOLDS),
    )
    for margin in (0.0, 0.3):
        runs = [
            in_tens(tableau(offline, margin, threshold), agreement[:, :200])[0]
            for threshold in THRESHOLDS
        ]
        accuracies = 1 - mistakes(np.array(runs)[..., 100:]).mean((1, 2))
        by_threshold.plot(THRESHOLDS, accuracies, "o-", label=f"Fast-IST, margin {margin:g}")
        row(margin, *map(harness.percent, accuracies))
    for name, style in {"equal weights": "k:", f"Hedge, β = {best}": "k--"}.items():
        by_threshold.plot(
            THRESHOLDS,
            [1 - mistakes(scores[name][:, 100:200]).mean()] * len(THRESHOLDS),
            style,
            label=name,
        )
    by_threshold.set(xlabel="threshold T", ylabel="accuracy on rows 101 to 200")

    for name, each in weights.items():
        settling.semilogy(
            np.arange(20, STEPS + 1, 10), np.abs(np.diff(each, axis=0)).sum(-1).mean(-1), label=name
        )
    settling.set(xlabel="rows from each user", ylabel="change of the weights in ten rows")
    for ax in (pivots, by_threshold, settling):
        ax.legend(frameon=False, fontsize="x-small")
    harness.save(pivots, arguments.out, "ist-figures-1-2-3")

    errors, times = harness.panels(2)
    plots.running_error(
        {name: mistakes(each) for name, each in scores.items()}, smooth=50, ax=errors
    ).set_ylim(0, 0.35)
    timed = {name: functools.partial(method, agreement) for name, method in methods.items()}
    timed["Hedge, β = 0.5"] = functools.partial(baselines.hedge, agreement, 0.5)
    milliseconds = {
        name: 1000 * each / arguments.users for name, each in harness.race(timed).items()
    }
    times.barh(list(milliseconds), list(milliseconds.values()), log=True)
    times.set(xlabel="ms for one user's 1,000 rows")
    row = harness.table("Over 1,000 rows", "method", "error, %", "ms for a user")
    for name, each in scores.items():
        row(
            name,
            harness.percent(mistakes(each).mean()),
            f"{milliseconds[name]:.2f}" if name in timed else "",
        )
    harness.save(errors, arguments.out, "ist-figures-4-5")
    har.main(arguments)


if __name__ == "__main__":
    harness.run(main, quick={"users": 20}, one_core=True, users=100)
