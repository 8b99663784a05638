"""Each day, hold the portfolio that would have lost least on the worst of the latest days.

The mean loss on the worst tenth of days is the conditional value at risk, or CVaR. Over n days it
is the least `t + sum(max(0, loss - t)) / (0.1 n)` for any t, so minimising it is a linear program
with a row for each day. As one day enters and another leaves, a few pivots restore the optimum.
"""

import numpy as np

from jaxcl import lp

MARKETS, DAYS, ASSETS, WINDOW, TAIL = 20, 1000, 6, 100, 0.1
random = np.random.default_rng(0)
# Each asset's volatility changes every 250 days.
volatility = random.lognormal(np.log(0.01), 0.7, (MARKETS, DAYS // 250, ASSETS)).repeat(250, 1)
returns = volatility * random.standard_t(4, (MARKETS, DAYS, ASSETS))

# The variables are the weights, which are not negative and sum to one, and then t, which is free.
is_weight = np.r_[np.ones(ASSETS), 0]
budget = lp.Rows(is_weight[None], b=1, below=np.inf, above=np.inf)
program = lp.Program(cost=1 - is_weight, rows=budget, lower=np.where(is_weight, 0, -np.inf))
a = np.concatenate([returns, np.ones((MARKETS, DAYS, 1))], axis=2)  # a @ x is t minus the loss.
days = lp.Rows(a, b=0, below=1 / (TAIL * WINDOW), above=0)
run = lp.simulate(program, days, WINDOW, snapshots_every=1)

# With only a few days, the program is unbounded. Trading starts when the window is full.
solved = not np.asarray(run.statuses)[:, WINDOW - 1 :].any()
weights = np.asarray(run.snapshots)[:, WINDOW - 1 : -1, :ASSETS]  # from the evening before
portfolios = {"rolling": weights, "frozen": weights[:, :1], "equal": 1 / ASSETS}
risks = {}
for name, held in portfolios.items():
    gains = np.sort((held * returns[:, WINDOW:]).sum(2))
    risks[name] = -gains[:, : round(TAIL * gains.shape[1])].mean()
    print(f"{name} weights lose {risks[name]:.2%} on the worst tenth of days")
print(f"{np.mean(np.asarray(run.pivots)):.2f} pivots a day; every full window solved: {solved}")
