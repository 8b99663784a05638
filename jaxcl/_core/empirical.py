"""Every constant that was fitted to data, or chosen by trying values.

They are the same for all data. Each group names the script that measures it: run that script again
before you change one. Read a constant as `empirical.NAME`, so that a script can try other values.
Limits of memory and time, and numerical tolerances, stand beside the code that they bound.
"""

# --- How real rows differ from Gaussian surrogates -------------------------------------------
# `python -m benchmarks.allowances` sweeps each of these, on rows kept aside from training rows.
# Each is a round value near the best, and every sweep includes zero, which is its ablation.

# Real rows have heavier tails, so this share of surrogates is made outliers for each tenfold of
# the features.
OUTLIER_SHARE = 0.04
# Surrogates flatter a mixture, so part of its gain over a linear rule is discounted. In ranking:
RANKING_DISCOUNT_FOR_OVERDISPERSION = 0.4  # for each unit of overdispersion
RANKING_DISCOUNT_FOR_FEW_ROWS = 0.3  # where rows are few beside the features
# In a forecast:
FORECAST_DISCOUNT_FOR_WIDTH = 0.2  # for each tenfold of the features beyond ten
FORECAST_DISCOUNT_FOR_OVERDISPERSION = 1.5  # for each unit of overdispersion
# A forecast's interval widens by these multiples:
UNCERTAINTY_OF_TAILS = 2.0  # of the error that the outliers added
UNCERTAINTY_OF_GAIN = 0.2  # of the square root of the gain over a linear rule
# For `is_novel`: the share of real rows' extra variation that leads away from every class.
OUTWARD_SHARE = 0.5

# An outlier lies this many times as far out. It is held fixed while `OUTLIER_SHARE` is swept.
OUTLIER_SPREAD = 2.0

# --- Choosing among candidates ---------------------------------------------------------------
# `python -m benchmarks.forecast` measures how far the choice falls short of the best in hindsight.

NEAR_TIE = 1.002  # A loss within this factor of the least ties with it, and the earlier one wins.
# Scaling by variance magnifies columns that are seldom used, so it must win by this factor.
HANDICAP_OF_VARIANCE = 1.05
KEPT_ROWS_TO_CHOOSE = 200  # Fewer kept rows are noisier than surrogates are biased.
MIXTURE_RANK = 64  # the most leading directions that a mixture's component keeps
# The knees tried in calibrating, as shares of the best class's typical lead over the next.
KNEES = (1.0, 0.25, 1 / 16)
# Surrogates do not judge mixtures once categories and gaps hold this share of the variance.
# `python -m benchmarks.real_tables` has such tables.
MOST_DISCRETE_VARIANCE = 0.25
# Folds can calibrate a rule only if some class has more rows than this. Otherwise a lead of one
# standard deviation gets this logit. `python -m benchmarks.few_rows` measures both.
ROWS_TO_CALIBRATE, LOGIT_OF_A_DEVIATION = 3.5, 1.3

# --- Ablations of mechanisms that have no constant -------------------------------------------
# Each was switched off on 12 problems: 190 to 1,500 training rows of USPS, WISDM, UCI HAR,
# Banking77, digits and breast cancer, judged on other training rows. Figures are with -> without.
#
# `Modelled._overdispersion`: error 8.13 -> 8.47%; forecast off by 1.5 -> 2.4 points.
# `KNEES`, for the discriminant: log loss 0.310 -> 0.330.
# `final_spread`, for a shared covariance: the interval holds on 11 -> 7 problems.
# `final_spread`, for the rows that folds leave out: forecast off by 1.50 -> 1.62 points.
# `calibration._reliability`, on two or three rows a class: the gap between confidence and accuracy
#   in `benchmarks.few_rows` is 6.7 -> 8.6 points, though log loss is 0.81 -> 0.78.
# `held_out.fine_turns`: forecast off by 1.33 -> 1.46 points.
# `novelty._excess_by_parts`, against the estimate by traces: the same mean rate of false alarms,
#   but asked for 1%, the worst is 2.6 -> 4.0%.

# --- The transfer rule -----------------------------------------------------------------------
# `python -m benchmarks.new_subject` measures it. B is the covariance of tasks' offsets.

# A few tasks span only a few directions, so this share of B is spread over all directions.
ISOTROPIC_SHARE = 0.9
COMMON_SHARE = 0.5  # the share of B that all of a task's classes have in common
SMALL_TASK = 20  # rows for each class, at which a task's own class frequencies count for half
TASKS_DIFFER = 1.5  # Tasks differ if they scatter this many times as much as sampling explains.

# --- Tuning a classifier's task weights ------------------------------------------------------
# `python -m benchmarks.task_weights --validation 1` measures them together.

# More than `rules.error` uses, so that rows which are only just right also move the weights.
PROXY_SMOOTHING = 0.2
PROXY_PENALTY = 0.01  # of the least-squares proxy, as a share of a column's scatter
WORST_SHARPNESS = 30  # The smooth maximum heeds errors within about 3% of the worst.
CAP_PENALTY = 10  # Exceeding a cap by 10% costs as much as the whole goal.
CAP_MARGIN = 0.96  # Each round lowers its aim to this share, so that errors land below their caps.
# Weights below these shares of a typical weight are also tried at zero.
NEGLIGIBLE_WEIGHTS = (0.2, 0.5, 0.75)
# Free weights would overfit few rows, so every error counts this many extra mistakes,
EXTRA_MISTAKES = 2.0
# and a weight w must cut the goal by a share of `(w - 1) log(w) * WEIGHT_PULL / rows`.
WEIGHT_PULL = 3.0

# --- The ensemble ----------------------------------------------------------------------------
# `python -m benchmarks.ensemble` measures it, in the column `signed=True`. The committee's other
# numbers are the defaults of `ensemble.Settings`.

# In deciding which members to trust, all the offline rows count as this many of a user's own.
OFFLINE_HEAD_START = 10

# --- Few rows and wild rows ------------------------------------------------------------------
# `python -m benchmarks.few_rows` measures both.

FEW_ROWS = 20  # With at most this many rows for each class, a column's span is mostly chance.
# Columns' variances must then differ this many times more than sampling would make them, for their
# units to be half believed.
EVIDENCE_OF_UNITS = 8
# A fold is wild if a row lies this many standard deviations out, and the fold adds this many times
# more to a column's scatter than all ordinary rows do. Nearer rows cost less than a lost fold.
WILD_DEVIATIONS, WILD_OUTWEIGHS = 20, 4
PLENTY_OF_ROWS = 30  # These may stand for a cell, even if most of its rows are set aside.
SMALL_CELL = 15  # Of so few rows, one fold may well hold most.
WORTH_A_FOLD = 0.05  # A spoiled column must hold this share of all that is known of the classes.
WILD_STEP = 10  # A value gets a warning if it lies this many times further out than any other.

# --- The online learner ----------------------------------------------------------------------
# `python -m benchmarks.online` measures them together. No script sweeps them one by one. The
# numbers that a user may change are the defaults of `online.Settings`.

FIRST_SUM = 4.0  # The mixture's first weights sum to this, so members that agree give odds of e^4.
FIRST_VARIANCE = 4.0  # of each of those weights
LEAST_RELEVANCE = 0.1  # Every column is granted this share of the noise in its evidence.
TILE_VARIANCE = 0.5  # a target's variance, as a share of that of the tiles' score before learning
# One row adds at most this much evidence of a drift, so that a few wrong labels mark nothing.
MOST_EVIDENCE = 2.0
DRIFT_STANDARD_ERRORS = 2.0  # In a drift, mistakes exceed their usual number by this many.
CALM_ROWS = 100.0  # After the start or a drift, it takes this many rows to know the usual error.

# --- Learning from corrections ---------------------------------------------------------------
# `python -m benchmarks.corrections --parts settings` sweeps these, and `corrections.Settings`.

SETTINGS_PULL = 0.003  # the cost of moving a setting by a factor of e, times the number of people
# Settings are learned by squared error, and by these multiples:
COST_OF_HARM = 0.5  # of any excess over the shipped model's squared error
COST_OF_SURPRISE = 0.1  # of log loss, which keeps rare outcomes from being ruled out
SAME_PLACE = 0.1  # A row repeats another if its columns typically differ by this many scales.
UNDOING_REACH = 0.7  # Within this many, a correction replaces an earlier one that it refutes.
SCALE_OF_ONE_ROW = 0.5  # With no `fit`, the first row has scales of this share of its values.
ROWS_TO_SHOW = 3  # A class with fewer kept rows keeps some of its shipped probability,
UNSHOWN_REACH = 0.25  # except within about this distance of a kept row,
HABITUAL_MISTAKE = 1 / 3  # or if the shipped model wrongly gives it this share of the kept rows.
