"""`PersonalizedEnsemble` as a service: the time for one row, with few users held and with many."""

import time

import numpy as np

from benchmarks.common import harness
from jaxcl import PersonalizedEnsemble

EXPERTS, ACTIVE = 20, 5  # Active users have full windows. A user's size does not depend on that.
FEW, BATCH, SPELLS, SPELL = 100, 1000, 20, 50


def main(arguments):
    random = np.random.default_rng(0)

    def rows(count):
        y = random.integers(0, 2, count)
        return np.where(random.random((count, EXPERTS)) < 0.65, y[:, None], 1 - y[:, None]), y

    models = {held: PersonalizedEnsemble() for held in (FEW, arguments.users)}
    for held, model in models.items():
        model.partial_fit(*rows(held), user=np.arange(held))
        model.partial_fit(*rows(100 * ACTIVE), user=np.arange(100 * ACTIVE) % ACTIVE)

    def timed(call, *given, **named):
        start = time.perf_counter()
        call(*given, **named)
        return time.perf_counter() - start

    times, batches = {name: [] for name in models}, {name: [] for name in models}
    for _ in range(SPELLS):  # The models take turns, so that a noisy spell hits all alike.
        spell = [(*rows(1), turn % ACTIVE) for turn in range(SPELL)]
        for name, model in models.items():
            for votes, y, user in spell:
                learning = timed(model.partial_fit, votes, y, user=user)
                times[name].append([learning, timed(model.predict, votes, user=user)])
    for votes, y in (rows(BATCH) for _ in range(3)):
        for name, model in models.items():
            batches[name].append(timed(model.partial_fit, votes, y, user=np.arange(BATCH) % FEW))

    row = harness.table(
        "ms for one row, median / 99th percentile",
        *("users held", "partial_fit", "predict", "in a batch"),
    )
    for held, each in times.items():
        quantiles = np.quantile(each, [0.5, 0.99], 0).T
        learning, predicting = ("{:.2f} / {:.2f}".format(*1000 * pair) for pair in quantiles)
        row(f"{held:,}", learning, predicting, f"{1000 * min(batches[held]) / BATCH:.2f}")
    print(f"\nPeak memory: {harness.peak_gib():.2f} GiB.")


if __name__ == "__main__":
    harness.run(main, quick={"users": 2000}, users=100_000)
