"""Simulate any number of users in chunks, keeping finished chunks on disk if asked."""

import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh
from jax.typing import ArrayLike

from jaxcl import ensemble, ist, lp, sharding
from jaxcl._core.checks import check_count, require
from jaxcl._core.meshes import on_host
from jaxcl._host import disk, terminal

TIE = 1e-6  # A score this small is zero but for rounding.


def mistakes_of(scores: ArrayLike, y: ArrayLike | None = None) -> Array:
    """Compute `evaluation.mistakes` in JAX, so that it can be traced."""
    scores = jnp.asarray(scores)
    if y is None:
        return jnp.where(jnp.abs(scores) <= TIE, 0.5, scores < 0).astype(jnp.float32)
    y = jnp.asarray(y)
    require(y.shape == scores.shape[:-1], f"y must have shape {scores.shape[:-1]}, not {y.shape}")
    leaders = scores >= scores.max(-1, keepdims=True) - TIE
    right = leaders & (y[..., None] == jnp.arange(scores.shape[-1]))
    return (1 - right.sum(-1) / leaders.sum(-1)).astype(jnp.float32)


class UserResults(NamedTuple):
    """What `simulate_users` keeps of each user's run. It unpacks as a tuple.

    Attributes:
        weights: The last weights (users, experts), or an ensemble's (users, contrasts, experts).
            For linear programs, the last solution (users, variables).
        errors: The share of rows (users,) that were predicted wrongly before they were learned. A
            tie counts as a guess. For linear programs, the mean cost of a row at the solution from
            before it entered, which is infinite if that solution ever broke a streamed constraint.
        pivots: The mean number of pivots for a row (users,). An ensemble counts none, and has NaN.
        status: The `Status` flags of the module that ran (users,).
    """

    weights: np.ndarray
    errors: np.ndarray
    pivots: np.ndarray
    status: np.ndarray


@on_host
def simulate_users(
    stream: Callable[[Array], Any],
    users: int,
    *,
    seed: int = 0,
    chunk: int = 4096,
    folder: str | os.PathLike[str] | None = None,
    mesh: Mesh | None = None,
    progress: bool = True,
    **options: Any,
) -> UserResults:
    """Simulate more users than fit in memory. The size of a chunk changes no result.

    Args:
        stream: A pure JAX function that draws one user's rows from a random key. If it returns
            agreements (steps, experts), they go to `ist.simulate`. If it returns a pair of votes
            and labels, they go to `ensemble.simulate`. If it returns `lp.Rows` whose `a` is
            (steps, variables), they go to `lp.simulate`.
        users: The number of users.
        seed: Each user's key is made from this and the user's number. The default is 0.
        chunk: The number of users in memory at a time. The default is 4,096.
        folder: Where to keep finished chunks, so that the same call goes on from where it stopped.
            A folder that holds another run is refused. By default nothing is written.
        mesh: Devices to share each chunk among, from `sharding.mesh`. By default one is used.
        progress: Whether to show a progress bar, if standard error is a terminal. By default, yes.
        **options: Passed to that `simulate`, the same for all users. An ensemble needs `classes`,
            and linear programs need `program` and `window`.

    Returns:
        The `UserResults`, as NumPy arrays.

    Example:
        Of three experts, the first is right most often:

        >>> from jaxcl.evaluation.simulations import agreements
        >>> def stream(key):
        ...     return agreements(key, jnp.array([0.9, 0.6, 0.5]), steps=30)
        >>> results = simulate_users(stream, users=11, chunk=11, window=10)
        >>> results.weights.shape, int(results.weights.mean(0).argmax())
        ((11, 3), 0)
    """
    check_count("users", users)
    check_count("chunk", chunk)
    chunk = min(chunk, users)

    def draw(number: ArrayLike) -> Any:
        return stream(jax.random.fold_in(jax.random.key(seed), number))

    def user(_: None, number: Array) -> UserResults:
        return _simulate_one(jax.tree.map(lambda x: jnp.expand_dims(x, 0), draw(number)), options)

    program = jax.jit(functools.partial(sharding.map_batch, user, mesh, None))

    def run(first: int) -> UserResults:
        path = folder is not None and Path(folder, f"users-{first}.npz")
        if path and sharding.everywhere(path.exists(), mesh):
            with np.load(path) as saved:
                return UserResults(**saved)
        results = sharding.to_host(program(np.arange(first, first + chunk, dtype=np.int32)))
        if path:
            with disk.replacing(path) as temporary, temporary.open("wb") as file:
                np.savez(file, **results._asdict())
        return results

    if folder is not None:
        # A function cannot be compared, so the stream is known by its first few users.
        _claim(Path(folder), (seed, chunk, sorted(options.items()), jax.vmap(draw)(np.arange(8))))
    with terminal.progress(progress) as bar:
        parts = list(map(run, bar.track(range(0, users, chunk), description="Simulating")))
    return jax.tree.map(lambda *pieces: np.concatenate(pieces)[:users], *parts)


def _simulate_one(rows: Any, options: dict[str, Any]) -> UserResults:
    """Simulate one user, whose rows have a first axis of length one."""
    run: Any
    error: Any  # Here the results are JAX's arrays.
    if isinstance(rows, lp.Rows):
        require("program" in options, "for lp.Rows, give the program and the window")
        run = lp.simulate(rows=rows, **options)
        excess = run.scores - rows.b
        costs = jnp.where(excess > 0, rows.above, -rows.below) * excess
        error = costs.sum(where=excess != 0) / costs.size  # An infinite slope times zero is NaN.
        return UserResults(run.x[0], error, run.pivots.mean(), run.status[0])
    if isinstance(rows, tuple | list):
        require("classes" in options, "for votes and labels, give the number of classes")
        run, y = ensemble.simulate(*rows, **options), rows[1]
        judged = (run.predictions >= 0) & (y >= 0) & (y.astype(int) < options["classes"])
        error, pivots = mistakes_of(run.logits, y).mean(where=judged), jnp.float32(jnp.nan)
    else:
        require("classes" not in options, "with classes, stream must return votes and labels")
        run = ist.simulate(rows, **options)
        error, pivots = mistakes_of(run.scores).mean(), run.pivots.mean()
    return UserResults(run.weights[0], error, pivots, run.status[0])


def _claim(folder: Path, settings: Any) -> None:
    """Mark a folder as this experiment's, or refuse it if it holds another's chunks."""
    leaves, structure = jax.tree.flatten(settings)
    digest = hashlib.sha256(str(structure).encode())
    for leaf in map(np.asarray, leaves):
        digest.update(f"{leaf.dtype}{leaf.shape}".encode() + leaf.tobytes())
    path = folder / "settings.sha256"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with disk.replacing(path) as temporary:
            temporary.write_text(digest.hexdigest())
    refusal = f"{folder} holds a run with another stream, seed, chunk or options. Use a new folder."
    require(path.read_text() == digest.hexdigest(), refusal)
