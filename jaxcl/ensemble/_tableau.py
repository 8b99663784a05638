"""IST as a learner of the ensemble."""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jaxcl import ist
from jaxcl._core.containers import container, static
from jaxcl.ensemble._learner import Numbers, Row, StreamLearner, cast_like

T = TypeVar("T")


@container
class Tableau(StreamLearner):
    """A learner whose weights have the least hinge loss on a window of the latest rows: IST.

    `ist.simulate` describes the loss. The state is an `ist.State`, with an axis of members.

    Args:
        margin: The score below which a row has a loss, or one for each member; 0.3 by default.
        prior_share: The share of the weight, in [0, 1), that always stays on the prior, or one
            for each member; 0 by default.
        gate: An `ist.Gate`. By default there is none, and every row is learned.
        window: How many of the latest rows are kept; 100 by default.
        max_pivots: The most pivots for each row. By default there is no limit.
        method: How the tableau pivots; `"primal"` by default. `ist.init` lists the methods.
    """

    margin: Numbers = 0.3
    prior_share: Numbers = 0.0
    gate: ist.Gate | None = None
    window: int = static(default=100)
    max_pivots: int | None = static(default=None)
    method: str = static(default="primal")

    def members(self, like: Array) -> list[Array]:
        """Return the members' margins and prior shares, as two arrays of one shape."""
        return jnp.broadcast_arrays(cast_like(self.margin, like), cast_like(self.prior_share, like))

    def init(self, prior: Array) -> ist.State:
        """Give each member an empty window."""
        options: dict[str, Any] = {"method": self.method, "gate": self.gate, "dtype": prior.dtype}

        def member(share: Array) -> ist.State:
            return ist.init(prior.size, self.window, prior=prior, prior_share=share, **options)

        return jax.vmap(member)(self.members(prior)[1].ravel())

    def weights(self, state: ist.State) -> Array:
        """Return each member's current weights."""
        weights = ist.weights(state)
        return weights.reshape(*self.members(weights)[0].shape, -1)

    def follow(self, state: ist.State, rows: Row, valid: Array) -> tuple[ist.State, Array]:
        """Run each member as one of the users of `ist.simulate`."""
        first = self.weights(state)
        margins = self.members(first)[0].reshape(-1, 1)
        agreement = jnp.broadcast_to(rows.agreement, (len(margins), *rows.agreement.shape))
        options: dict[str, Any] = {"history": False, "weights_every": 1, "row_weights": rows.weight}
        run = ist.simulate(agreement, None, margins, self.max_pivots, valid, state, **options)
        assert run.snapshots is not None
        later = run.snapshots.swapaxes(0, 1).reshape(valid.size, *first.shape)
        return run.state, jnp.concatenate([first[None], later])


def parts_of(tree: Any, kind: type[T]) -> list[T]:
    """Return the parts of one class that are nested in a learner, or in its state."""
    leaves = jax.tree.leaves(tree, lambda part: isinstance(part, kind))
    return [part for part in leaves if isinstance(part, kind)]
