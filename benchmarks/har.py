"""Every new UCI HAR subject adapted in one batched call, with 187 experts."""

import numpy as np

from benchmarks.common import har_experts, harness
from jaxcl import datasets, ist
from jaxcl.evaluation import baselines, mistakes

WINDOW = 60


def methods(offline, agreement, valid):
    """Each method's scores. The tableaus start at the optimum of the offline rows."""

    def start(margin, window=WINDOW, **options):
        return ist.init(agreement.shape[-1], window, offline=offline, margin=margin, **options)

    yield "equal weights", baselines.fixed(agreement)
    yield "frozen weights", baselines.fixed(agreement, ist.weights(start(0.3, len(offline))))
    for beta in (0.25, 0.5, 0.7, 0.9):
        yield f"Hedge, β = {beta}", baselines.hedge(agreement, beta)
    for margin in (0.0, 0.3, 0.5):
        exact = start(margin, method="published")
        gated = start(margin, method="published", gate=ist.Gate(10, 2))
        yield (
            f"IST, margin {margin:g}",
            ist.simulate(agreement, margin=margin, valid=valid, state=exact).scores,
        )
        yield (
            f"Fast-IST, margin {margin:g}",
            ist.simulate(agreement, margin=margin, max_pivots=4, valid=valid, state=gated).scores,
        )


def main(arguments):
    data = datasets.har(arguments.data)
    votes = {
        name: har_experts.expert_votes(data, classes) for name, classes in har_experts.PAIRS.items()
    }
    row = harness.table("Experts' accuracy, %", "pair", "mean", "best", "worst")
    for name, each in votes.items():
        accuracies = (each.agreement() > 0).mean(0)
        row(name, *map(harness.percent, (accuracies.mean(), accuracies.max(), accuracies.min())))

    errors, steps = {}, max(each.streams().shape[1] for each in votes.values())
    rows = min(len(each.split(0)[0].y) for each in votes.values())
    for each in votes.values():
        offline = each.split(0)[0].agreement()[:rows]
        # Both orders of all 18 subjects are one batch.
        agreement = np.concatenate([each.split(seed)[1].streams(steps) for seed in (0, None)])
        valid = agreement.any(-1)
        for name, scores in methods(offline, agreement, valid):
            wrong = (mistakes(scores) * valid).reshape(2, -1).sum(1) / valid.reshape(2, -1).sum(1)
            errors.setdefault(name, []).append(wrong)
    row = harness.table(
        "Predict-then-learn error, %, shuffled / as recorded", "method", *votes, "mean"
    )
    for name, by_pair in errors.items():
        row(
            name,
            *(" / ".join(map(harness.percent, both)) for both in [*by_pair, np.mean(by_pair, 0)]),
        )


if __name__ == "__main__":
    harness.run(main, quick={})
