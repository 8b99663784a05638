"""The ensemble with no tuning, beside rivals tuned in hindsight."""

import functools

import jax
import numpy as np

from benchmarks.common import har_experts, harness
from jaxcl import PersonalizedEnsemble, datasets, ensemble
from jaxcl.evaluation import baselines, mistakes, simulations

BETAS = (0.25, 0.5, 0.7, 0.8, 0.9, 0.95, 0.97, 0.98, 0.99, 0.995)
RATES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
RIVALS = {
    "equal": [baselines.fixed],
    "best Hedge": [functools.partial(baselines.hedge, beta=beta) for beta in BETAS],
    "AdaHedge": [baselines.adahedge],
    "best logistic": [functools.partial(baselines.logistic, rate=rate) for rate in RATES],
}


def estimator_errors(offline, online, **options):
    """The estimator's error, and its offline model's."""
    model = PersonalizedEnsemble(**options).fit(offline.votes, offline.y)
    summary = model.partial_fit(online.votes, online.y, user=online.subject).summary()
    return np.average(summary[["error", "offline_error"]], 0, summary["rows"])


def errors(offline, online):
    """For each method, its error with each of its settings."""
    labels = np.union1d(offline.y, online.y)
    classes, (votes, y, valid) = len(labels), online.ballots(labels)
    fitted_to = labels.searchsorted(offline.votes), labels.searchsorted(offline.y)

    def simulated(signed):
        start = ensemble.init(votes.shape[-1], classes, signed, offline=fitted_to)
        run = ensemble.simulate(votes, y, classes, valid=valid, state=start)
        return mistakes(run.logits, y)[valid].mean()

    default, frozen = estimator_errors(offline, online)
    own = {"default": default, "simulate": simulated(False), "signed": simulated(True)}
    return {name: [error] for name, error in (own | {"frozen": frozen}).items()} | {
        name: [mistakes(rival(votes, y=y, classes=classes), y)[valid].mean() for rival in rivals]
        for name, rivals in RIVALS.items()
    }


def simulated_votes(broken, users):
    draw = simulations.shifted_users(jax.random.key(0), users, 1000, broken=broken)
    random = np.random.default_rng(0)

    def as_votes(agreement):
        rows = np.reshape(agreement, (-1, agreement.shape[-1]))
        y = random.choice([-1, 1], len(rows))
        return har_experts.Votes(rows * y[:, None], y, np.arange(len(rows)) // agreement.shape[-2])

    return as_votes(draw.offline), as_votes(draw.agreement)


def main(arguments):
    methods = "default", "simulate", "signed", "frozen", *RIVALS
    row = harness.table("Predict-then-learn error, %", "data", *methods, "signed / logistic")

    def report(name, problems):
        runs = [errors(*each) for each in problems]
        best = {method: np.mean([run[method] for run in runs], 0).min() for method in methods}
        ratio = best["signed"] / best["best logistic"]
        row(name, *(harness.percent(each, 2) for each in best.values()), f"{ratio:.2f}")

    if "simulations" in arguments.parts:
        for name, broken in {"shifted": 0.0, "broken": 0.4}.items():
            report(f"{name} simulation", [simulated_votes(broken, arguments.users)])
    if "sensors" not in arguments.parts:
        return
    data = datasets.har(arguments.data)
    pairs = [har_experts.expert_votes(data, classes) for classes in har_experts.PAIRS.values()]
    six = har_experts.expert_votes(data, range(1, 7), 40)
    wisdm = har_experts.wisdm_votes(arguments.data)
    for order, seed in {"shuffled": 0, "as recorded": None}.items():
        report(f"HAR pairs, {order}", [each.split(seed) for each in pairs])
        report(f"HAR six classes, {order}", [six.split(seed)])
        report(f"WISDM six classes, {order}", [wisdm.split(seed)])
    tree = estimator_errors(*six.split(0), contrasts="tree")[0]
    one = [estimator_errors(*each.split(0), margin=0.5, prior_share=0.5)[0] for each in pairs]
    print(
        f"\nShuffled: a tree on six-class HAR {tree:.2%}; one tableau on pairs {np.mean(one):.2%}."
    )


if __name__ == "__main__":
    quick = {"users": 16, "parts": ["simulations"]}
    harness.run(main, quick=quick, users=64, parts=["simulations", "sensors"])
