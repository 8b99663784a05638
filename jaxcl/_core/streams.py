"""What every learner's `simulate` shares: checking its arguments, and running many users.

A learner is written for one user, as a function `follow(state, rows)`. Its state is a container
with a `status` field, whose shape tells one user's state, `()`, from many users', `(users,)`.
A `simulate` then takes four steps:

    valid = streams.valid_steps(valid, users, steps)
    state = init(...) if state is None else state
    streams.check_state(state, State, users, classes=classes)
    return streams.run_users(follow, state, (X, y, valid), mesh)
"""

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import fields, replace
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.sharding import Mesh
from jax.typing import ArrayLike, DTypeLike

from jaxcl._core.checks import require
from jaxcl._core.containers import container_name
from jaxcl._core.loops import scan_in_pieces
from jaxcl._core.meshes import spread
from jaxcl._core.shapes import broadcast, check_shape

T = TypeVar("T")

# A CPU differentiates this many users at a time. More would take more memory and be no faster.
# Without a gradient small states gain nothing from groups, and all the users run at once.
USERS_IN_A_GRADIENT = 256


def valid_steps(valid: ArrayLike | None, users: int, steps: int) -> Array:
    """Return the mask (users, steps) that is false for padding. With None, there is no padding."""
    return per_step("valid", True if valid is None else valid, users, steps, bool)


def per_step(name: str, values: ArrayLike, users: int, steps: int, dtype: DTypeLike) -> Array:
    """Broadcast the argument called `name` to (users, steps).

    Broadcasting reads a vector as one value for each step. A caller who meant one for each user
    is told how to say so.
    """
    array = jnp.asarray(values, dtype)
    if array.shape == (users,) and users > 1:
        advice = f"Pass {name}[:, None] for a value for each user, or {name}[None] for each step."
        if users != steps:
            raise ValueError(f"{name} of shape ({users},) does not fit {steps} steps. {advice}")
        warnings.warn(f"{name} is read as one for each step. {advice}", stacklevel=4)
    return broadcast(name, array, users=users, steps=steps)


def as_rows(x: Array, y: Array, valid: Array, **row: int) -> tuple[Array, Array, Array]:
    """Check what a `step` was given, and return it with a first axis of rows.

    `x` is one row or several, and `row` names a row's axis and gives its length. There is a `y`
    for each row, and a `valid` for each or one for all.
    """
    rows = {"rows": len(x)} if x.ndim > 1 else {}
    check_shape("X" if rows else "x", x, **rows, **row)
    check_shape("y", y, **rows)
    check_shape("valid", valid, **(rows if valid.ndim else {}))
    return jnp.atleast_2d(x), y.ravel(), jnp.broadcast_to(valid, y.size)


def check_state(state: Any, kind: type, users: int | None = None, **options: Any) -> None:
    """Refuse a state that does not suit a call.

    Args:
        state: What the caller passed.
        kind: The learner's `State` class.
        users: How many users the call has, or None for a function of one user. One user's state
            is always accepted.
        **options: The call's options. Each must be None, or equal the state's attribute of that
            name.
    """
    if not isinstance(state, kind):
        given = container_name(type(state)).removeprefix("builtins.")
        raise ValueError(f"state must be an {container_name(kind)}, not {given}")
    shape = state.status.shape  # type: ignore[attr-defined]
    if shape not in [(), (users,)]:
        raise ValueError(f"state holds users of shape {shape}, but this takes {users or 'one'}")
    for name, option in options.items():
        check_unchanged(name, option, getattr(state, name))


def check_unchanged(name: str, given: Any, own: Any) -> None:
    """Refuse an option that is given, and differs from the one that a state was made with."""
    if given not in (None, own):
        raise ValueError(f"{name} is {given!r}, but the state was made with {own!r}")


def is_readable(tree: Any) -> bool:
    """Tell whether this process can read the values: they are not traced, nor on another host."""
    arrays = [leaf for leaf in jax.tree.leaves(tree) if isinstance(leaf, Array)]
    return all(not isinstance(x, jax.core.Tracer) and x.is_fully_addressable for x in arrays)


def traced_settings(
    settings: T | None, kind: type[T], dtype: DTypeLike, *, ranges: Any = True, **lengths: Any
) -> T:
    """Check a learner's settings, as far as they are readable, and turn their numbers into arrays.

    Args:
        settings: What the caller passed. None stands for the defaults.
        kind: The learner's `Settings` class, whose fields `containers.setting` declares.
        dtype: The arrays' type.
        ranges: False for a learner that takes any numbers, and flags a run in which they fail.
        **lengths: For each setting that is a vector, the number of features if it has a value for
            each, or None if it may have any length.
    """
    given: Any = kind() if settings is None else settings
    require(isinstance(given, kind), f"settings must be an instance of {container_name(kind)}")
    arrays = {}
    for field in fields(given):
        name, value, is_static = field.name, getattr(given, field.name), field.metadata["static"]
        if is_static or value is None or (ranges and is_readable(value)):
            field.metadata["setting"].check(name, value)
        if value is None or is_static:
            continue
        array = jnp.asarray(value, dtype)
        if name not in lengths:
            arrays[name] = broadcast(name, array)
        elif lengths[name] is None:
            arrays[name] = array.ravel()
        else:
            arrays[name] = broadcast(name, array, features=lengths[name])
    return replace(given, **arrays)


def flags_of(faults: Mapping[Any, Array]) -> Array:
    """Return a status that has each flag whose mask of rows is true anywhere."""
    return sum((jnp.int32(flag) * rows.any() for flag, rows in faults.items()), jnp.int32(0))


@functools.partial(jax.jit, static_argnames="axes", inline=True)
def replicate(tree: T, axes: tuple[int, ...]) -> T:
    """Copy every leaf along new leading `axes`, such as `(users,)` or a state's `status.shape`."""
    return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, axes + leaf.shape), tree)


@functools.partial(jax.jit, static_argnames=("follow", "mesh", "options", "group"))
def run_users(
    follow: Callable[..., T],
    state: Any,
    rows: Any,
    mesh: Mesh | None,
    options: tuple = (),
    group: int = 0,
) -> T:
    """Call `follow(state, rows, *options)` for every user, in one compiled program.

    Args:
        follow: A function of one user. Define it at a module's top level: a new function object
            compiles again.
        state: Every user's state, or one state from which they all start.
        rows: A tree of arrays whose first axis is the users.
        mesh: Devices to share the users among, or None.
        options: Hashable arguments, which are fixed in the program.
        group: For a learner with large states: a CPU always runs only this many users at a time,
            so that they stay in cache. With 0, users are grouped only to bound a gradient's memory.

    Returns:
        The results of `follow`, with a first axis of users.
    """
    if state.status.ndim == 0:
        state = replicate(state, jax.tree.leaves(rows)[0].shape[:1])
    batched = jax.vmap(lambda user: follow(*user, *options))

    def on_one_device(_: None, users: Any) -> T:
        if jax.default_backend() != "cpu":
            return batched(users)
        if group:
            return _in_groups(batched, users, group)
        few = len(jax.tree.leaves(users)[0]) <= USERS_IN_A_GRADIENT
        return batched(users) if few else _with_grouped_gradient(batched, users)

    return spread(on_one_device, mesh, None, (state, rows))


def _in_groups(batched: Callable[[Any], T], users: Any, size: int) -> T:
    return scan_in_pieces(lambda _, some: (None, batched(some)), None, users, size, "edge")[1]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _with_grouped_gradient(batched: Callable[[Any], T], users: Any) -> T:
    """Return `batched(users)`, but differentiate it for `USERS_IN_A_GRADIENT` at a time."""
    return batched(users)


@functools.partial(_with_grouped_gradient.defjvp, symbolic_zeros=True)
def _grouped_jvp(batched: Callable[[Any], T], primals: Any, tangents: Any) -> tuple[T, T]:
    leaves, structure = jax.tree.flatten(primals[0])
    # Inputs that are not being differentiated stay constants, and cost no tangents.
    changes = enumerate(jax.tree.leaves(tangents[0]))
    moving = {at: change for at, change in changes if not isinstance(change, SymbolicZero)}

    def in_groups(moved: dict[int, Array]) -> T:
        users = jax.tree.unflatten(structure, [moved.get(at, x) for at, x in enumerate(leaves)])
        return _in_groups(batched, users, USERS_IN_A_GRADIENT)

    _, change = jax.jvp(in_groups, [{at: leaves[at] for at in moving}], [moving])
    return _with_grouped_gradient(batched, *primals), change
