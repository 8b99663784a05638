"""Many users in one compiled program."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxcl._core.checks import check_count
from jaxcl._core.containers import container
from jaxcl._core.meshes import any_mesh_by_user
from jaxcl._core.operations import as_float
from jaxcl._core.shapes import check_shape
from jaxcl._core.streams import per_step, replicate, run_users
from jaxcl.ensemble._learner import Learner
from jaxcl.ensemble._settings import Settings
from jaxcl.ensemble._stream import Ballots, State, follow, status
from jaxcl.ensemble._tableau import Tableau, parts_of
from jaxcl.ensemble._user import bias, check_votes, init, learner_of, weights


@container
class Run:
    """The result of `simulate`."""

    predictions: Array  # (users, steps), before each row was learned; -1 where there is none
    logits: Array  # (users, steps, classes) likewise; their softmax is `predict_proba`'s
    weights: Array  # (users, contrasts, experts), after the last step
    bias: Array  # (users, contrasts), zero unless it is signed
    snapshots: Array | None  # (users, steps // k, contrasts, experts), after every k-th step
    status: Array  # (users,) `Status` flags
    state: State  # to go on from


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

    This is `PersonalizedEnsemble` as a function. The logits and the weights are differentiable with
    respect to the settings, votes that are probabilities, and the row weights.

    Args:
        votes: (users, steps, experts) class numbers, with -1 to abstain; or (users, steps, experts,
            classes) probabilities, with zeros to abstain.
        y: (users, steps) class numbers. A row with any other label is predicted, but it is flagged
            and not learned.
        classes: How many there are.
        signed: Whether weights may be negative, and each contrast has a bias.
        settings: The default committee's `Settings`, or any `Learner` in its place. With a `state`
            they replace that state's numbers, but not its prior shares or a gate's threshold,
            which `init` fixes.
        valid: (users, steps), false for padding, which changes nothing.
        state: Where to go on from: an earlier run's, or one from `init` for all users. It keeps its
            own `signed`, `settings` and the next three.
        mesh: Devices to share the users among.
        contrasts: As in `init`.
        window: As in `init`.
        max_pivots: As in `init`. On an accelerator, 4 takes far fewer kernels than `None`.
        row_weights: What each row's loss is multiplied by; it broadcasts to (users, steps).
        weights_every: With k, `snapshots` holds the weights after steps k, 2k and so on.

    >>> votes = jnp.array([[[0, 1, 1], [2, 0, 0], [1, 2, 2]] * 5])  # Only the first is right.
    >>> run = simulate(votes, votes[..., 0], classes=3, window=10)
    >>> run.predictions[0, :2].tolist(), run.predictions[0, -3:].tolist()
    ([1, 0], [0, 2, 1])
    """
    votes, y = jnp.asarray(votes), jnp.asarray(y)
    check_count("classes", classes, least=2)
    check_votes("votes", votes, classes, users=None, steps=None, experts=None)
    users, steps, experts = votes.shape[:3]
    check_shape("y", y, users=users, steps=steps)
    if weights_every is not None:
        check_count("weights_every", weights_every)

    options: dict[str, Any] = {"window": window, "max_pivots": max_pivots}
    if state is None:
        # Class numbers have no precision of their own, so they take JAX's.
        dtype = as_float(votes[:0]).dtype if votes.ndim == 4 else None
        kind = "pairs" if contrasts is None else contrasts
        state = init(experts, classes, signed, settings, contrasts=kind, dtype=dtype, **options)
    else:
        given = {"experts": experts, "classes": classes, "contrasts": contrasts}
        _check_state(state, users, given | {"signed": signed or None}, options)
        if settings is not None:
            state = replace(
                state, learner=replicate(_renumbered(state, settings), state.status.shape)
            )

    if row_weights is not None:
        row_weights = per_step("row_weights", row_weights, users, steps, state.weights.dtype)
    valid = per_step("valid", True if valid is None else valid, users, steps, bool)
    return run_users(
        _run_user, state, Ballots(votes, y, valid, row_weights), mesh, (weights_every,)
    )


def _tableau_options(learner: Learner) -> dict[str, Any]:
    tableau = next(iter(parts_of(learner, Tableau)), None)
    names = ("window", "max_pivots", "method")
    return {name: getattr(tableau, name, None) for name in names}


def _check_state(state: State, users: int, given: dict[str, Any], options: dict[str, Any]) -> None:
    if not isinstance(state, State):
        raise ValueError(f"state must be an ensemble's, not {type(state).__name__}")
    if state.seen.shape not in [(), (users,)]:
        raise ValueError(f"state holds users of shape {state.seen.shape}, but votes has {users}")
    own = {name: getattr(state, name) for name in given} | _tableau_options(state.learner)
    for name, value in (given | options).items():
        if value not in (None, own[name]):
            raise ValueError(f"{name} is {value!r}, but the state was made with {own[name]!r}")


def _renumbered(state: State, settings: Settings | Learner) -> Learner:
    """A learner with the state's members, and these numbers."""
    options = _tableau_options(state.learner) if isinstance(settings, Settings) else {}
    learner = learner_of(settings, state.signed, **options)
    learner = jax.tree.map(lambda number: jnp.asarray(number, state.weights.dtype), learner)
    new = jax.eval_shape(learner.init, state.weights.reshape(-1, state.weights.shape[-1])[0])
    axes = state.weights.ndim - 1

    def sizes(tree: Any, skipped: int) -> set[tuple[Any, ...]]:
        return {(path, leaf.shape[skipped:]) for path, leaf in jax.tree.leaves_with_path(tree)}

    methods = {_tableau_options(each)["method"] for each in (learner, state.learner)}
    if len(methods) > 1 or not sizes(new, 0) <= sizes(state.learned, axes):
        raise ValueError("settings has other members than those that the state was made with")
    return learner


def _run_user(state: State, ballots: Ballots, weights_every: int | None) -> Run:
    state, logits, predictions, kept = follow(state, ballots, weights_every)
    kept = None if kept is None else kept[..., : state.experts]
    return Run(predictions, logits, weights(state), bias(state), kept, status(state), state)
