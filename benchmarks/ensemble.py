"""`PersonalizedEnsemble()` with no tuning, beside rivals tuned in hindsight."""

import jax
import numpy as np
import scipy.special

from benchmarks.common import har_experts, harness
from jaxcl import PersonalizedEnsemble, datasets
from jaxcl.evaluation import simulations

BETAS = np.array([0.25, 0.5, 0.7, 0.8, 0.9, 0.95, 0.97, 0.98, 0.99, 0.995])
RATES = np.array([0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0])
RIVALS = ("equal", "frozen", "best Hedge", "AdaHedge", "best logistic")


def rival_mistakes(votes, y):
    """One user's mistakes by equal weights, Hedge, AdaHedge and logistic regression.

    Each is a weighted vote among any number of classes. A tie among k counts as (k - 1) / k.
    """
    experts, classes = votes.shape[1], np.union1d(votes, y)
    ballots, truth = (votes[..., None] == classes).astype(float), y[:, None] == classes
    wrong = (votes != y[:, None]).astype(float)
    before = wrong.cumsum(0) - wrong
    hedged = scipy.special.softmax(np.log(BETAS)[:, None, None] * before, -1)

    adaptive, gap = np.empty(wrong.shape), 1e-9
    logistic = np.empty((len(RATES), *wrong.shape))
    current = np.full((len(RATES), experts), 1 / experts)
    for step, loss in enumerate(wrong):
        rate = np.log(experts) / gap
        adaptive[step] = scipy.special.softmax(-rate * before[step])
        gap += max(
            adaptive[step] @ loss + scipy.special.logsumexp(-rate * loss, b=adaptive[step]) / rate,
            0,
        )
        logistic[:, step] = current
        current += (
            RATES[:, None]
            * (truth[step] - scipy.special.softmax(current @ ballots[step], -1))
            @ ballots[step].T
        )

    def mistakes(weights):
        support = np.einsum("wsm,smk->wsk", weights, ballots)
        leaders = support >= support.max(-1, keepdims=True) - 1e-9
        return (1 - (leaders * truth).sum(-1) / leaders.sum(-1)).sum(-1)

    return [
        mistakes(weights)
        for weights in (np.ones((1, *wrong.shape)), hedged, adaptive[None], logistic)
    ]


def errors(offline, online, **options):
    """The model's error, its offline model's, and each rival's for each of its settings."""
    model = PersonalizedEnsemble(**options).fit(offline.votes, offline.y)
    summary = model.partial_fit(online.votes, online.y, user=online.subject).summary()
    own, frozen = np.average(summary[["error", "offline_error"]], 0, summary["rows"])
    users = [online.where(online.subject == user) for user in np.unique(online.subject)]
    totals = zip(*[rival_mistakes(user.votes, user.y) for user in users], strict=True)
    equal, *others = (np.sum(each, 0) / len(online.y) for each in totals)
    return [[own], equal, [frozen], *others]


def simulated(broken, users):
    draw = simulations.shifted_users(jax.random.key(0), users, 1000, broken=broken)
    random = np.random.default_rng(0)

    def as_votes(agreement):
        rows = np.reshape(agreement, (-1, agreement.shape[-1]))
        y = random.choice([-1, 1], len(rows))
        return har_experts.Votes(rows * y[:, None], y, np.arange(len(rows)) // agreement.shape[-2])

    return as_votes(draw.offline), as_votes(draw.agreement)


def main(arguments):
    row = harness.table(
        "Predict-then-learn error, %", "data", "default", *RIVALS, "/ Hedge", "/ logistic"
    )

    def report(name, runs):
        best = [np.mean(each, 0).min() for each in zip(*runs, strict=True)]
        row(
            name,
            *(harness.percent(each, 2) for each in best),
            f"{best[0] / best[3]:.2f}",
            f"{best[0] / best[5]:.2f}",
        )

    data = datasets.har(arguments.data)
    pairs = [har_experts.expert_votes(data, classes) for classes in har_experts.PAIRS.values()]
    six = har_experts.expert_votes(data, range(1, 7), 40)
    wisdm = har_experts.wisdm_votes(arguments.data)
    for order, seed in {"shuffled": 0, "as recorded": None}.items():
        report(f"HAR pairs, {order}", [errors(*each.split(seed)) for each in pairs])
        report(f"HAR six classes, {order}", [errors(*six.split(seed))])
        report(f"WISDM six classes, {order}", [errors(*wisdm.split(seed))])
    report("HAR six classes, shuffled, tree", [errors(*six.split(0), contrasts="tree")])
    report(
        "HAR pairs, shuffled, one tableau",
        [errors(*each.split(0), margin=0.5, prior_share=0.5) for each in pairs],
    )
    for name, broken in {"shifted": 0.0, "broken": 0.4}.items():
        report(f"{name} simulation", [errors(*simulated(broken, arguments.users))])


if __name__ == "__main__":
    harness.run(main, quick={"users": 16}, users=64)
