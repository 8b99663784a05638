"""`PersonalizedEnsemble` as a service: one row's latency, with few users held and with many."""

import time

import numpy as np

from benchmarks.common import harness
from jaxcl import PersonalizedEnsemble

EXPERTS, ACTIVE = 20, 5  # Active users have full windows. A user's size does not depend on that.


def main(arguments):
    random = np.random.default_rng(0)

    def rows(count):
        y = random.integers(0, 2, count)
        return np.where(random.random((count, EXPERTS)) < 0.65, y[:, None], 1 - y[:, None]), y

    models = {held: PersonalizedEnsemble() for held in (100, arguments.users)}
    for held, model in models.items():
        model.partial_fit(*rows(held), user=np.arange(held))
        model.partial_fit(*rows(100 * ACTIVE), user=np.arange(100 * ACTIVE) % ACTIVE)

    times = {held: [] for held in models}
    for turn in range(1000):
        votes, y = rows(1)
        for held, model in models.items():
            marks = [time.perf_counter()]
            model.partial_fit(votes, y, user=turn % ACTIVE)
            marks.append(time.perf_counter())
            model.predict(votes, user=turn % ACTIVE)
            times[held].append(np.diff([*marks, time.perf_counter()]))
    row = harness.table(
        "ms for one row, median / 99th percentile", "users held", "partial_fit", "predict"
    )
    for held, each in times.items():
        row(
            f"{held:,}",
            *(
                "{:.2f} / {:.2f}".format(*pair)
                for pair in 1000 * np.quantile(each, [0.5, 0.99], 0).T
            ),
        )
    print(f"\nPeak memory: {harness.peak_gib():.2f} GiB.")


if __name__ == "__main__":
    harness.run(main, quick={"users": 2000}, users=100_000)
