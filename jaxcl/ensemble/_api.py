"""The public functions: `simulate` for many users, and `init` and `step` for one."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxcl._core.checks import NONE, check_choice, check_count, whole
from jaxcl._core.containers import container
from jaxcl._core.meshes import any_mesh, any_mesh_by_user, first_state
from jaxcl._core.operations import as_float
from jaxcl._core.shapes import broadcast, check_shape
from jaxcl._core.streams import (
    check_state,
    check_unchanged,
    per_step,
    replicate,
    run_users,
    valid_steps,
)
from jaxcl.ensemble._committee import Settings, offline_start
from jaxcl.ensemble._learner import Learner, Regression, Tableau, cast_like, parts_of
from jaxcl.ensemble._stream import Run, State, VoteRows, follow, screen
from jaxcl.ensemble.contrasts import KINDS, outputs, signs
from jaxcl.ist import Gate, Status


@any_mesh_by_user
def simulate(
    votes: ArrayLike,
    y: ArrayLike,
    classes: int,
    signed: bool = False,
    settings: Settings | Learner | None = None,
    valid: ArrayLike | None = None,
    state: State | None = None,
    mesh: Mesh | None = None,
    *,
    contrasts: str | None = None,
    window: int | None = None,
    max_pivots: int | None = None,
    row_weights: ArrayLike | None = None,
    weights_every: int | None = None,
) -> Run:
    """Adapt every user's weights to that user's stream, predicting each row before learning it.

    This is `PersonalizedEnsemble` as a pure function. The logits and the weights are differentiable
    with respect to the settings, the row weights, and votes that are probabilities.

    Args:
        votes: (users, steps, experts) class numbers, with -1 to abstain; or (users, steps, experts,
            classes) probabilities, with zeros to abstain.
        y: (users, steps) the numbers of the true classes. A row with any other label is predicted,
            but it is flagged and not learned.
        classes: The number of classes, at least 2.
        signed: Whether weights may be negative, and each contrast has a bias.
        settings: The default committee's `Settings`, or any `Learner` to use in its place. With a
            `state`, they replace that state's numbers. Only `init` can set the prior shares and a
            gate's threshold, so other ones are refused, or flagged as `BAD_PRIOR` if traced.
        valid: (users, steps), false for padding, which changes nothing. By default all are true.
        state: Where to start: an earlier run's state, or one from `init` for all users. A state
            keeps its own `signed`, `settings`, `contrasts`, `window` and `max_pivots`.
        mesh: Devices to share the users among, such as `sharding.mesh()`.
        contrasts: `"pairs"`, the default, or `"tree"`. `init` describes them.
        window: How many of the latest rows the default committee's tableaus keep; 100 by default.
        max_pivots: The most pivots that those tableaus make for a row; no limit by default. On an
            accelerator, 4 launches far fewer kernels than no limit does.
        row_weights: What each row's loss is multiplied by, at least 0; 1 by default. It broadcasts
            to (users, steps).
        weights_every: With a number k, `snapshots` holds the weights after steps k, 2k and so on.

    Returns:
        A `Run`. A row with a bad value is skipped, and flagged in the run's `status`.

    Example:
        Five users each label 70 rows. Of five experts, only the first is right:

        >>> y = jnp.tile(jnp.arange(70) % 3, (5, 1))
        >>> votes = jnp.stack([y] + 4 * [(y + 1) % 3], -1)
        >>> run = simulate(votes, y, classes=3)
        >>> run.predictions[0, :2].tolist(), run.predictions[0, -3:].tolist()
        ([1, 2], [1, 2, 0])
    """
    votes, y = jnp.asarray(votes), jnp.asarray(y)
    check_count("classes", classes, least=2)
    _check_votes("votes", votes, classes, users=None, steps=None, experts=None)
    users, steps, experts = votes.shape[:3]
    check_shape("y", y, users=users, steps=steps)
    (whole(1) | NONE).check("weights_every", weights_every)

    options: dict[str, Any] = {"window": window, "max_pivots": max_pivots}
    if state is None:
        # Class numbers have no precision of their own, so they take JAX's.
        dtype = as_float(votes[:0]).dtype if votes.ndim == 4 else None
        kind = "pairs" if contrasts is None else contrasts
        state = init(experts, classes, signed, settings, contrasts=kind, dtype=dtype, **options)
    else:
        check_state(state, State, users, experts=experts, classes=classes, contrasts=contrasts)
        check_unchanged("signed", signed or None, state.signed)  # False is also its default.
        for name, given in options.items():
            check_unchanged(name, given, _tableau_options(state.learner)[name])
        state = state if settings is None else _with_settings(state, settings)

    valid = valid_steps(valid, users, steps)
    if row_weights is not None:
        row_weights = per_step("row_weights", row_weights, users, steps, state.weights.dtype)
    rows = VoteRows(votes, y, valid, row_weights)
    return run_users(follow, state, rows, mesh, (weights_every,))


def _tableau_options(learner: Learner) -> dict[str, Any]:
    """Return the static options of a learner's first `Tableau`. They are None if it has none."""
    tableau = next(iter(parts_of(learner, Tableau)), None)
    return {name: getattr(tableau, name, None) for name in ("window", "max_pivots", "method")}


def _with_settings(state: State, settings: Settings | Learner) -> State:
    """Replace the numbers of a state's learner, or refuse settings that have other members."""
    options = _tableau_options(state.learner)
    inherited = options if isinstance(settings, Settings) else {}
    learner = _learner_of(settings, state.signed, **inherited)
    learner = jax.tree.map(lambda number: cast_like(number, state.weights), learner)

    def shapes(tree: Any, skipped: int) -> set[tuple[Any, ...]]:
        return {(path, leaf.shape[skipped:]) for path, leaf in jax.tree.leaves_with_path(tree)}

    # The state may have more leaves than a new one, since row weights add some.
    new = jax.eval_shape(learner.init, state.weights.reshape(-1, state.weights.shape[-1])[0])
    fits = shapes(new, 0) <= shapes(state.learned, state.weights.ndim - 1)
    if not fits or _tableau_options(learner)["method"] != options["method"]:
        raise ValueError("settings has other members than those that the state was made with")
    changed = replace(state, learner=replicate(learner, state.status.shape))
    asked, own = _fixed_by_init(changed), _fixed_by_init(state)
    differs = jnp.asarray(asked.shape != own.shape or ~jnp.allclose(asked, own))
    if not isinstance(differs, jax.core.Tracer) and differs:
        raise ValueError("settings changes a prior share or a gate's threshold. Give it to init.")
    return replace(changed, status=state.status | differs * int(Status.BAD_PRIOR))


def _fixed_by_init(state: State) -> Array:
    """Return each user's prior shares and gate thresholds, which a learner reads only to start."""
    learner, users = state.learner, state.status.shape
    parts: list[Any] = [*parts_of(learner, Tableau), *parts_of(learner, Regression)]
    shares = [part.prior_share for part in parts]
    numbers = jax.tree.leaves([jnp.zeros(users), shares, parts_of(learner, Gate)])  # never empty
    return jnp.concatenate([each.reshape(*users, -1) for each in numbers], -1)


@container
class EnsembleInfo:
    """What one `step` predicted. `step` describes the fields."""

    prediction: Array
    logits: Array
    status: Array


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
        classes: The number of classes, at least 2.
        signed: Whether weights may be negative, and each contrast has a bias.
        settings: The default committee's `Settings`, or any `Learner` to use in its place.
        contrasts: How the classes are split in two. `"pairs"` has a learner for each pair, in the
            order (0, 1), (0, 2) and so on. `"tree"` halves the classes again and again, and has a
            learner for each node, depth first.
        window: How many of the latest rows the default committee's tableaus keep; 100 by default.
        max_pivots: The most pivots that those tableaus make for a row; no limit by default.
        prior: (experts,) or (contrasts, experts) the weights to start from; equal by default.
        offline: Votes and labels to fit the prior to, as `PersonalizedEnsemble.fit` does. The votes
            are (rows, experts) or (rows, experts, classes). Give this or `prior`, not both.
        dtype: The precision. By default it is JAX's: float32, or float64 in x64 mode.

    Returns:
        The state, for `step` or `simulate`.

    Example:
        >>> from jaxcl.ensemble import weights
        >>> weights(init(experts=2, classes=3, window=10)).tolist()  # a row for each pair
        [[0.5, 0.5], [0.5, 0.5], [0.5, 0.5]]
    """
    check_count("experts", experts)
    check_count("classes", classes, least=2)
    check_choice("contrasts", contrasts, KINDS)
    if signed not in (True, False):
        raise ValueError(f"signed must be True or False, not {signed!r}")
    learner = _learner_of(settings, signed, window=window, max_pivots=max_pivots)
    rows = None
    if offline is not None:
        if prior is not None:
            raise ValueError("give prior or offline, not both")
        votes, y = map(jnp.asarray, offline)
        _check_votes("offline votes", votes, classes, rows=None, experts=experts)
        check_shape("offline labels", y, rows=len(votes))
        rows = VoteRows(votes, y, jnp.ones(y.shape, bool), None)
    prior = as_float(jnp.asarray(1 if prior is None else prior, dtype or float))
    prior = broadcast("prior", prior, contrasts=signs(classes, contrasts).shape[1], experts=experts)
    zero = jnp.int32(0)
    state = State(learner, None, prior, zero, zero, int(classes), contrasts, bool(signed))
    return _start(state, rows, settings if isinstance(settings, Settings) else Settings())


def _learner_of(settings: Settings | Learner | None, signed: bool, **options: Any) -> Learner:
    """Return the learner that `settings` stands for. `options` go to its tableaus, unless None."""
    given = {name: value for name, value in options.items() if value is not None}
    if settings is None or isinstance(settings, Settings):
        return (settings or Settings()).committee(signed, **given)
    if not isinstance(settings, Learner):
        raise ValueError(f"settings must be Settings or a Learner, not {type(settings).__name__}")
    if given:
        names = " and ".join(given)
        raise ValueError(f"{names} cannot be given with a learner: set that on its Tableau")
    return settings


def _check_votes(name: str, votes: Array, classes: int, **axes: int | None) -> None:
    """Refuse votes that are neither class numbers on these axes nor probabilities on one more."""
    last = {"classes": classes} if votes.ndim > len(axes) else {}
    check_shape(name, votes, **axes, **last)
    if votes.shape[len(axes) - 1] == 0:
        raise ValueError(f"{name} must have at least one expert")


@jax.jit
def _start(state: State, offline: VoteRows | None, settings: Settings) -> State:
    """Start every contrast's learner, in a state whose `weights` are the caller's prior."""
    prior, signed = state.weights, state.signed
    sizes = jnp.abs(prior).sum(1, keepdims=True)
    usable = ((prior >= 0).all() | signed) & ((sizes > 0) & (sizes < jnp.inf)).all()
    prior = jnp.where(usable, prior, 1) / jnp.where(usable, sizes, prior.shape[1])
    prior = jnp.pad(prior, ((0, 0), (0, int(signed))))  # The bias starts at zero.
    flags = jnp.where(usable, 0, jnp.int32(Status.BAD_PRIOR))
    learner = jax.tree.map(lambda number: cast_like(number, prior), state.learner)
    if offline is None:
        learned = jax.vmap(learner.init)(prior)
    else:
        offline, _, flags = screen(offline, state.classes)
        table = cast_like(signs(state.classes, state.contrasts), prior)
        sides = table[offline.y] * offline.valid[:, None]
        agreement = cast_like(outputs(offline.votes, table, signed), prior) * sides[..., None]
        learned = jax.vmap(lambda own: offline_start(learner, own, settings, signed), 1)(agreement)
    first = jax.vmap(learner.weights)(learned)
    if first.shape != prior.shape:
        raise ValueError("a learner with several members must be put in a Committee")
    return replace(state, learner=learner, learned=learned, weights=first, status=flags)


@any_mesh
@jax.jit
def step(
    state: State, votes: ArrayLike, y: ArrayLike, valid: ArrayLike = True
) -> tuple[State, EnsembleInfo]:
    """Predict one row of one user, and then learn it.

    Args:
        state: One user's state, from `init` or an earlier step.
        votes: (experts,) class numbers, with -1 to abstain; or (experts, classes) probabilities.
        y: The number of the true class.
        valid: False for padding, which changes nothing.

    Returns:
        The next state, and an info with three fields. `prediction` and `logits` (classes,) are
        from before the row was learned; the prediction is -1 for padding or unreadable votes.
        `status` has the user's `Status` flags so far.

    Example:
        >>> from jaxcl.ensemble import weights
        >>> state = init(experts=3, classes=2, window=10)
        >>> state, info = step(state, jnp.array([0, 1, 0]), 1)
        >>> int(info.prediction), int(weights(state).argmax())
        (0, 1)
    """
    votes = jnp.asarray(votes)
    check_state(state, State)
    _check_votes("votes", votes, state.classes, experts=state.experts)
    check_shape("y", y)
    check_shape("valid", valid)
    row = VoteRows(votes, jnp.asarray(y), jnp.asarray(valid, bool), None)
    run = follow(state, jax.tree.map(lambda leaf: leaf[None], row), None)
    return run.state, EnsembleInfo(run.predictions[0], run.logits[0], run.status)
