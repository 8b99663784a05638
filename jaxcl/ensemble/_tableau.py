"""IST as a learner."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from jaxcl import ist
from jaxcl._core.containers import container, static
from jaxcl.ensemble._learner import Row, StreamLearner, numbers

T = TypeVar("T")


def parts_of(tree: Any, kind: type[T]) -> list[T]:
    """The parts of one kind in a learner, or in its state."""
    leaves = jax.tree.leaves(tree, lambda part: isinstance(part, kind))
    return [part for part in leaves if isinstance(part, kind)]


@container
class Tableau(StreamLearner):
    """The weights with the least hinge loss on a window of rows. The options are `ist.simulate`'s.

    Its state is an `ist.State` with an axis of members.
    """

    margin: ArrayLike | tuple[float, ...] = 0.3
    prior_share: ArrayLike | tuple[float, ...] = 0.0
    gate: ist.Gate | None = None
    window: int = static(default=100)
    max_pivots: int | None = static(default=None)
    method: str = static(default="primal")

    def members(self, like: Array) -> list[Array]:
        """Each member's margin and prior share, in arrays of one shape."""
        return jnp.broadcast_arrays(numbers(self.margin, like), numbers(self.prior_share, like))

    def init(self, prior: Array) -> ist.State:
        """Empty windows."""

        def member(share: Array) -> ist.State:
            options: dict[str, Any] = {
                "gate": self.gate,
                "prior": prior,
                "prior_share": share,
                "dtype": prior.dtype,
            }
            return ist.init(prior.size, self.window, method=self.method, **options)

        return jax.vmap(member)(self.members(prior)[1].ravel())

    def weights(self, state: ist.State) -> Array:
        """The vertex, with the prior's share."""
        weights = ist.weights(state)
        return weights.reshape(*self.members(weights)[0].shape, -1)

    def follow(self, state: ist.State, rows: Row, valid: Array) -> tuple[ist.State, Array]:
        """Every member is one of `ist.simulate`'s users."""
        first = self.weights(state)
        margins = self.members(first)[0].reshape(-1, 1)
        run = ist.simulate(
            jnp.broadcast_to(rows.agreement, (len(margins), *rows.agreement.shape)),
            margin=margins,
            max_pivots=self.max_pivots,
            valid=valid,
            state=state,
            history=False,
            row_weights=rows.weight,
            weights_every=1,
        )
        assert run.snapshots is not None
        later = run.snapshots.swapaxes(0, 1).reshape(valid.size, *first.shape)
        return run.state, jnp.concatenate([first[None], later])
