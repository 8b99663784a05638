"""One user at a time, for people's own `scan` and `vmap`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike, DTypeLike

from jaxcl._core.checks import check_choice, check_count
from jaxcl._core.containers import container
from jaxcl._core.meshes import any_mesh, first_state
from jaxcl._core.operations import as_float
from jaxcl._core.shapes import broadcast, check_shape
from jaxcl.ensemble import contrasts as _contrasts
from jaxcl.ensemble import offline as _offline
from jaxcl.ensemble._learner import Learner
from jaxcl.ensemble._settings import Settings
from jaxcl.ensemble._stream import Ballots, State, follow, screen, status
from jaxcl.ist import Status


@container
class Info:
    """What one step did."""

    prediction: Array  # before the row was learned; -1 for padding or unreadable votes
    logits: Array  # (classes,)
    status: Array  # the user's flags so far


def learner_of(settings: Settings | Learner | None, signed: bool, **options: Any) -> Learner:
    """The learner that some settings stand for. `options` that are not None are its tableaus'."""
    given = {name: value for name, value in options.items() if value is not None}
    if settings is None or isinstance(settings, Settings):
        return (settings or Settings()).committee(signed, **given)
    if not isinstance(settings, Learner):
        raise ValueError(f"settings must be Settings or a Learner, not {type(settings).__name__}")
    if given:
        raise ValueError(
            f"{' and '.join(given)} cannot be given with a learner: its Tableau has that"
        )
    return settings


def check_votes(name: str, votes: Array, classes: int, **axes: int | None) -> None:
    """Refuse votes that are neither class numbers on these axes nor shares on one more."""
    shares = {"classes": classes} if votes.ndim > len(axes) else {}
    check_shape(name, votes, **axes, **shares)
    if votes.shape[len(axes) - 1] == 0:
        raise ValueError(f"{name} must have at least one expert")


@first_state
def init(
    experts: int,
    classes: int,
    signed: bool = False,
    settings: Settings | Learner | None = None,
    *,
    contrasts: str = "pairs",
    window: int | None = None,
    max_pivots: int | None = None,
    prior: ArrayLike | None = None,
    offline: tuple[ArrayLike, ArrayLike] | None = None,
    dtype: DTypeLike | None = None,
) -> State:
    """Make one user's state. `simulate` also accepts it as the start of every user.

    Args:
        experts: The number of experts.
        classes: The number of classes.
        signed: Whether weights may be negative, and each contrast has a bias.
        settings: The default committee's `Settings`, or any `Learner` in its place.
        contrasts: A learner for all `"pairs"` of classes, in the order (0, 1), (0, 2) and so on; or
            for each node of a `"tree"` that halves them, depth first.
        window: The number of latest rows that the default committee's tableaus fit: 100.
        max_pivots: Their budget for a row, as in `ist.simulate`.
        prior: The weights to start from, (experts,) or (contrasts, experts); equal ones by default.
        offline: In place of a prior, votes (rows, experts[, classes]) and labels to fit one to, as
            `PersonalizedEnsemble.fit` does.
        dtype: The precision; by default JAX's, which is float32 unless x64 is enabled.
    """
    check_count("experts", experts)
    check_count("classes", classes, least=2)
    check_choice("contrasts", contrasts, _contrasts.KINDS)
    if signed not in (True, False):
        raise ValueError(f"signed must be True or False, not {signed!r}")
    learner = learner_of(settings, signed, window=window, max_pivots=max_pivots)
    rows = None
    if offline is not None:
        if prior is not None:
            raise ValueError("give prior or offline, not both")
        votes, y = map(jnp.asarray, offline)
        check_votes("offline votes", votes, classes, rows=None, experts=experts)
        check_shape("offline labels", y, rows=len(votes))
        rows = Ballots(votes, y, jnp.ones(y.shape, bool), None)
    prior = as_float(jnp.asarray(1 if prior is None else prior, dtype or float))
    count = _contrasts.signs(classes, contrasts).shape[1]
    prior = broadcast("prior", prior, contrasts=count, experts=experts)
    numbers = settings if isinstance(settings, Settings) else Settings()
    return _init(learner, prior, rows, numbers, int(classes), contrasts, bool(signed))


@functools.partial(jax.jit, static_argnames=("classes", "contrasts", "signed"))
def _init(
    learner: Learner,
    prior: Array,
    offline: Ballots | None,
    settings: Settings,
    classes: int,
    contrasts: str,
    signed: bool,
) -> State:
    sizes = jnp.abs(prior).sum(1, keepdims=True)
    sound = ((prior >= 0).all() | signed) & ((sizes > 0) & (sizes < jnp.inf)).all()
    prior = jnp.where(sound, prior, 1) / jnp.where(sound, sizes, prior.shape[1])
    prior = jnp.pad(prior, ((0, 0), (0, int(signed))))
    flags = jnp.where(sound, 0, jnp.int32(Status.BAD_PRIOR))
    learner = jax.tree.map(lambda number: jnp.asarray(number, prior.dtype), learner)
    if offline is None:
        learned = jax.vmap(learner.init)(prior)
    else:
        offline, _, flags = screen(offline, classes)
        signs = jnp.asarray(_contrasts.signs(classes, contrasts), prior.dtype)
        outputs = _contrasts.outputs(offline.votes, signs, signed).astype(prior.dtype)
        agreement = outputs * (signs[offline.y] * offline.valid[:, None])[..., None]
        learned = jax.vmap(lambda rows: _offline.start(learner, rows, settings, signed), 1)(
            agreement
        )
    first = jax.vmap(learner.weights)(learned)
    if first.shape != prior.shape:
        raise ValueError("a learner with several members must be put in a Committee")
    return State(learner, learned, first, jnp.int32(0), flags, classes, contrasts, signed)


@any_mesh
def step(
    state: State, votes: ArrayLike, y: ArrayLike, valid: ArrayLike = True
) -> tuple[State, Info]:
    """Predict one row of one user, then learn it. The arguments are `simulate`'s.

    >>> state = init(experts=3, classes=2, window=10)
    >>> state, info = step(state, jnp.array([0, 1, 0]), 1)
    >>> int(info.prediction), int(weights(state).argmax())
    (0, 1)
    """
    votes = jnp.asarray(votes)
    check_shape(
        "state's weights (step takes one user)", state.weights, contrasts=None, experts=None
    )
    check_votes("votes", votes, state.classes, experts=state.experts)
    check_shape("y", y)
    check_shape("valid", valid)
    return _step(state, Ballots(votes, jnp.asarray(y), jnp.asarray(valid, bool), None))


@jax.jit
def _step(state: State, row: Ballots) -> tuple[State, Info]:
    state, logits, predictions, _ = follow(state, jax.tree.map(lambda leaf: leaf[None], row), None)
    return state, Info(predictions[0], logits[0], status(state))


def weights(state: State) -> Array:
    """The experts' weights (..., contrasts, experts)."""
    return state.weights[..., : state.experts]


def bias(state: State) -> Array:
    """What is added to each contrast's score (..., contrasts): zero unless it is signed."""
    return state.weights[..., state.experts :].sum(-1)
