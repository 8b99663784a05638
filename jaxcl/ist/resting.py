"""A user at rest between rows: a window and a basis, from which the tableau is rebuilt. Private.

The tableau is rebuilt for every row, so the result cannot depend on where a stream was cut,
saved or batched.

Weights come from one tableau, or from a *committee* whose members are mixed by how well each has
predicted that user. Its tableaus have different margins and prior shares, and their weights are
averaged over time. Its other members take small steps on the logistic loss (dual averaging with
AdaGrad's rate), which spreads weight over more experts than a vertex can.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxcl._core import matmul
from jaxcl._kernel import one_at_a_time, put, repeat, take
from jaxcl.ist import _learn, _stream
from jaxcl.ist._methods import METHODS, Plan
from jaxcl.ist._rebuild import basis_of
from jaxcl.ist._state import Gate, Rows, State
from jaxcl.ist._user import start

Record = dict[str, Any]  # one user's arrays for one contrast; see `Recipe.fields`

COMMITTEE = ((0.5, 0.5), (0.3, 0.0))  # each tableau's margin and prior share
RATES = (0.04, 0.01)  # of the logistic members
SLOPE = 4.0  # of the logistic loss that they descend
SHARPNESS = 8.0  # A score times this is a log-odds.
TRUST = 0.3  # How fast the mixture moves to the members with less log loss.
MEMORY = 0.998  # What each row leaves of the past: about 500 rows' worth.
LEAST_AVERAGING_RATE = 0.01


@dataclass(frozen=True)
class Recipe:
    """Everything about the learners that all users share."""

    experts: int
    window: int
    single: tuple[float, float] | None  # one tableau's margin and prior share; None: the committee
    method: str
    max_pivots: int | None
    gate: tuple[int, float] | None

    @property
    def tableaus(self) -> tuple[tuple[float, float], ...]:
        """Each tableau's margin and prior share."""
        return (self.single,) if self.single else COMMITTEE

    @functools.cached_property
    def fields(self) -> np.dtype:
        """A record's arrays, but for its `window` (window, experts)."""
        tableaus, experts = len(self.tableaus), self.experts
        fields: list[Any] = [
            ("weights", "<f4", experts),
            ("entered", "<i4"),
            ("seen", "<i4"),
            ("status", "<i4"),
            ("basis", "i1", (tableaus, experts + self.window + 1)),
        ]
        if self.gate:
            fields += [("queue", "<f4", (self.gate[0], experts)), ("queued", "<i4")]
        if not self.single:
            fields += [("averages", "<f4", (tableaus, experts)), ("pull", "<f4", experts)]
            fields += [("squares", "<f4"), ("losses", "<f4", tableaus + len(RATES))]
        return np.dtype(fields)

    def blank(self, prior: np.ndarray | float) -> np.ndarray:
        """The record of a user with no rows."""
        record = np.zeros((), self.fields)
        record["weights"] = prior
        record["basis"][:, [0, *range(self.experts, self.experts + self.window)]] = 1
        if not self.single:
            record["averages"] = prior
        return record


def project(point: Array) -> Array:
    """The nearest weights that are not negative and sum to one (Michelot's method)."""

    def level(kept: Array) -> Array:
        return (jnp.where(kept, point, 0).sum() - 1) / kept.sum()

    everything = jnp.ones(point.shape, bool)
    kept = repeat(
        lambda kept: kept & (point > level(kept)),
        everything,
        lambda kept: (kept & (point <= level(kept))).any(),
    )
    weights = jnp.where(kept, point - level(kept), 0)
    return weights / weights.sum()


def _logistic_members(record: Record, prior: Array) -> list[Array]:
    return [
        project(prior + rate * record["pull"] * lax.rsqrt(1 + record["squares"])) for rate in RATES
    ]


def _mixed(record: Record, prior: Array) -> Record:
    members = jnp.concatenate([record["averages"], jnp.stack(_logistic_members(record, prior))])
    return record | {"weights": matmul(jax.nn.softmax(-TRUST * record["losses"]), members)}


def _deliberate(record: Record, prior: Array, row: Array, vertices: Array) -> Record:
    """Score each member on a row, and let each learn it. The tableaus have already."""
    smooth = _logistic_members(record, prior)
    scores = matmul(jnp.concatenate([record["averages"], jnp.stack(smooth)]), row)
    # One gradient serves both logistic members, taken between them.
    slope = jax.nn.sigmoid(-SLOPE * scores[len(vertices) :].mean())
    rate = jnp.maximum(LEAST_AVERAGING_RATE, 2 / (record["entered"] + 2).astype(row.dtype))
    learned = {
        "losses": MEMORY * record["losses"] + jax.nn.softplus(-SHARPNESS * scores),
        "pull": MEMORY * record["pull"] + slope * row,
        "squares": MEMORY * record["squares"] + slope**2,
        "averages": record["averages"] + rate * (vertices - record["averages"]),
    }
    return _mixed(record | learned, prior)


def _wake(
    recipe: Recipe,
    record: Record,
    prior: Array,
    margin: Array,
    share: Array,
    basis: Array,
    plan: Plan,
) -> State:
    state = start(prior, share, recipe.window, recipe.method, recipe.gate and Gate(*recipe.gate))
    margins = jnp.where(jnp.arange(recipe.window) < record["entered"], margin, -1)
    window = replace(state.window, agreement=record["window"], margin=margins)
    kept = {name: record[name] for name in ("weights", "entered", "seen", "status")}
    state = _learn.refresh(replace(state, window=window, **kept), basis, plan)
    if state.queue is None:
        return state
    margins = 0 * state.queue.rows.margin + margin
    rows = replace(state.queue.rows, agreement=record["queue"], margin=margins)
    loss = _stream.mean_loss(state)
    queue = replace(state.queue, rows=rows, length=record["queued"], mean_loss=loss)
    return replace(state, queue=queue)


def _advance(recipe: Recipe, record: Record, prior: Array, row: Array | None) -> Record:
    plan = Plan(METHODS[recipe.method], None if row is None else recipe.max_pivots, lockstep=False)

    def tableau(own: tuple[Array, Array]) -> Record:
        (margin, share), basis = own
        state = _wake(recipe, record, prior, margin, share, basis, plan)
        if row is None:
            state, _ = _learn.settle(state, jnp.int32(0), jnp.bool(False), plan)
        else:
            state, _ = _stream.step(state, Rows(row, margin, jnp.int32(0)), jnp.bool(True), plan)
        result = {name: getattr(state, name) for name in ("weights", "entered", "seen", "status")}
        if state.queue is not None:
            result |= {"queue": state.queue.rows.agreement, "queued": state.queue.length}
        return result | {"window": state.window.agreement, "basis": basis_of(state.tableau)}

    each = lax.map(tableau, (jnp.asarray(recipe.tableaus, prior.dtype), record["basis"]))
    status = functools.reduce(jnp.bitwise_or, each["status"])
    first = {name: values[0] for name, values in each.items()}
    after = record | first | {"basis": each["basis"], "status": status}
    if recipe.single:
        return after
    if row is None:
        return _mixed(after | {"averages": each["weights"]}, prior)
    return _deliberate(after, prior, row, each["weights"])


@functools.partial(jax.jit, static_argnames="recipe")
def advance(
    recipe: Recipe, records: Record, priors: Array, rows: Array | None, count: Array
) -> Record:
    """Teach the first `count` records their rows; with no rows, bring each to its optimum."""

    def program(record: Record, prior: Array, row: Array | None, *, lockstep: bool) -> Record:
        return _advance(recipe, record, prior, row)

    def turn(index: Array, done: Record) -> Record:
        own = jax.tree.map(lambda leaf: take(leaf, index), (records, priors, rows))
        after = one_at_a_time(program, recipe.experts + recipe.window, *own)
        return jax.tree.map(lambda leaf, new: put(leaf, index, new), done, after)

    return lax.fori_loop(0, count, turn, records)


@jax.jit
def offline_weights(agreement: Array) -> Array:
    """Weights that fit all these rows at once: the logistic loss, with a pull to equal ones.

    Rows of zeros are padding.
    """
    equal = jnp.full(agreement.shape[1], 1 / agreement.shape[1], agreement.dtype)
    rows = jnp.maximum((agreement != 0).any(1).sum(), 1).astype(agreement.dtype)
    centred = agreement - agreement.mean(1, keepdims=True)  # No other direction keeps the sum.
    penalty = lax.rsqrt(rows) / (4 * RATES[0])
    curvature = SLOPE / 4 * jnp.linalg.eigvalsh(matmul(centred.T, centred))[-1] / rows + penalty

    def step(turn: Array, points: tuple[Array, Array]) -> tuple[Array, Array]:
        ahead = points[0] + (turn / (turn + 3)).astype(agreement.dtype) * (points[0] - points[1])
        pull = matmul(jax.nn.sigmoid(-SLOPE * matmul(agreement, ahead)), centred) / rows
        return project(ahead + (pull - penalty * (ahead - equal)) / curvature), points[0]

    return lax.fori_loop(0, 300, step, (equal, equal))[0]
