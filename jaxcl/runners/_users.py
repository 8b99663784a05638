"""Any number of simulated users, in chunks, with a run that can be stopped and taken up again."""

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
from rich.console import Console
from rich.progress import track

from jaxcl import ensemble, ist, sharding
from jaxcl._core.checks import check_count
from jaxcl._core.meshes import on_host
from jaxcl._host.disk import replacing

TIE = 1e-6  # A score this small is zero but for rounding.


def mistakes_of(scores: ArrayLike, y: ArrayLike | None = None) -> Array:
    """1 for a wrong sign or, with labels, a wrong class. A tie counts as a guess among the tied."""
    scores = jnp.asarray(scores)
    if y is None:
        return jnp.where(jnp.abs(scores) <= TIE, 0.5, scores < 0).astype(jnp.float32)
    y = jnp.asarray(y)
    if y.shape != scores.shape[:-1]:
        raise ValueError(f"y must have shape {scores.shape[:-1]}, not {y.shape}")
    leaders = scores >= scores.max(-1, keepdims=True) - TIE
    right = leaders & (y[..., None] == jnp.arange(scores.shape[-1]))
    return (1 - right.sum(-1) / leaders.sum(-1)).astype(jnp.float32)


class UserResults(NamedTuple):
    """What is kept of each user's run."""

    weights: np.ndarray  # (users, experts) or an ensemble's (users, contrasts, experts), at the end
    errors: np.ndarray  # (users,) predict-then-learn, a tie counting as a guess
    pivots: np.ndarray  # (users,) the mean for a step; NaN for an ensemble, which counts none
    status: np.ndarray  # (users,) `ist.Status` flags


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
    """Simulate more users than fit in memory. The chunking changes no result.

    Args:
        stream: A pure JAX function from a random key to one user's agreements (steps, experts),
            for `ist.simulate`; or to a pair of votes and labels, for `ensemble.simulate`.
        users: How many.
        seed: With a user's number, this makes that user's key.
        chunk: The number of users in memory at a time.
        folder: Where to keep finished chunks, so that the same call goes on from where it stopped.
        mesh: Devices to share each chunk among.
        progress: Show a progress bar, if standard error is a terminal.
        **options: For that function, the same for all users. An ensemble needs `classes`.
    """
    check_count("users", users)
    check_count("chunk", chunk)
    chunk = min(chunk, users)

    def draw(number: ArrayLike) -> Any:
        return stream(jax.random.fold_in(jax.random.key(seed), number))

    def user(_: None, number: Array) -> tuple[Array, ...]:
        rows = jax.tree.map(lambda leaf: leaf[None], draw(number))
        return (_ensemble_user if isinstance(rows, tuple | list) else _tableau_user)(rows, options)

    program = jax.jit(functools.partial(sharding.map_batch, user, mesh, None))
    if folder is not None:
        folder = Path(folder)
        first_streams = jax.vmap(draw)(np.arange(8))
        _claim(folder, (seed, chunk, sorted(options.items()), first_streams))

    parts, console = [], Console(stderr=True)
    hidden = console.quiet = not (progress and console.is_terminal)
    for first in track(range(0, users, chunk), "Simulating", console=console, disable=hidden):
        path = folder and folder / f"users-{first}.npz"
        if path and sharding.everywhere(path.exists(), mesh):
            with np.load(path) as saved:
                parts.append([saved[name] for name in UserResults._fields])
            continue
        numbers = np.arange(first, first + chunk, dtype=np.int32)
        parts.append(list(sharding.to_host(program(numbers))))
        if path:
            with replacing(path) as temporary, temporary.open("wb") as file:
                np.savez(file, **dict(zip(UserResults._fields, parts[-1], strict=True)))
    return UserResults(*(np.concatenate(field)[:users] for field in zip(*parts, strict=True)))


def _tableau_user(agreement: Array, options: dict[str, Any]) -> tuple[Array, ...]:
    if "classes" in options:
        raise ValueError("with classes, stream must return a pair: the votes and the labels")
    run = ist.simulate(agreement, **options)
    assert run.scores is not None
    assert run.pivots is not None
    return run.weights[0], mistakes_of(run.scores).mean(), run.pivots.mean(), run.status[0]


def _ensemble_user(rows: tuple[Array, Array], options: dict[str, Any]) -> tuple[Array, ...]:
    if "classes" not in options:
        raise ValueError("stream returns votes and labels, so give the number of classes")
    run = ensemble.simulate(*rows, **options)
    judged = (run.predictions >= 0) & (rows[1] >= 0) & (rows[1].astype(int) < options["classes"])
    error = (mistakes_of(run.logits, rows[1]) * judged).sum() / judged.sum()
    return run.weights[0], error, jnp.float32(jnp.nan), run.status[0]


def _claim(folder: Path, settings: Any) -> None:
    """Refuse a folder that holds another experiment's chunks."""
    leaves, structure = jax.tree.flatten(settings)
    digest = hashlib.sha256(str(structure).encode())
    for leaf in map(np.asarray, leaves):
        digest.update(f"{leaf.dtype}{leaf.shape}".encode() + leaf.tobytes())
    path = folder / "settings.sha256"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        with replacing(path) as temporary:
            temporary.write_text(digest.hexdigest())
    if path.read_text() != digest.hexdigest():
        raise ValueError(
            f"{folder} holds a run with another stream, seed, chunk or options. Use a new folder."
        )
