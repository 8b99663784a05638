"""Choose the defaults of `quantiles.Settings`, without the prices of 2023.

Each setting is halved and doubled in turn, with the others as they are in the source. If another
value is clearly better everywhere, put it there and run this again. The monthly series here are
not those of `benchmarks.quantiles`.
"""

import numpy as np

from benchmarks.common import harness, monthly, prices
from benchmarks.quantiles import WINDOW, covered, crps, ours
from jaxcl import quantiles


def main(arguments):
    X, y, day = prices.load(arguments.data)
    X, y, year = X[:, day < 20230000], y[:, day < 20230000], day[day < 20230000] // 10000
    sets = monthly.load(for_choosing=True).values()
    plain = [crps(ours(*own, window=WINDOW), own[1])[:, WINDOW:].mean(1) for own in sets]
    row = harness.table(
        f"CRPS on the prices, and on monthly series as a share of that with `window={WINDOW}`",
        *["Setting", "2021", "2022", "Monthly", "Least and most monthly coverage, %"],
    )

    def report(name, **settings):
        scores, shares, coverages = crps(ours(X, y, **settings), y), [], []
        for (forecasts, outcomes), base in zip(sets, plain, strict=True):
            Q = ours(forecasts, outcomes, **settings)
            shares.append(np.mean(crps(Q, outcomes)[:, WINDOW:].mean(1) / base))
            coverages.append(100 * covered(Q, outcomes)[:, WINDOW:].mean())
        years = [f"{scores[:, year == n].mean():.3f}" for n in (2021, 2022)]
        row(name, *years, f"{np.mean(shares):.4f}", f"{min(coverages):.1f}, {max(coverages):.1f}")

    report("the defaults")
    for name in arguments.settings:
        for value in getattr(quantiles.Settings(), name) * np.array([0.5, 2]):
            report(f"{name}={value:g}", **{name: value})


if __name__ == "__main__":
    traced = [name for name in vars(quantiles.Settings()) if name != "window"]
    harness.run(main, quick={"settings": ["memory"]}, settings=traced)
