import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcl import ist
from jaxcl._core.streams import USERS_IN_A_GRADIENT

random = np.random.default_rng(3)
INPUTS = (
    np.tanh(random.normal(0.2, 1, (2, 25, 5))),
    random.uniform(0.2, 0.5, (2, 25)),
    random.uniform(1, 2, 5),
    np.array(0.3),
)
PROBE = random.normal(size=5)


def test_gradients_through_the_gate_match_finite_differences(x64):
    def outputs(agreement, margin, prior, share):
        run = ist.simulate(
            agreement, 8, margin, history=False, prior=prior, prior_share=share, gate=ist.Gate(5, 1)
        )
        return run.objective.sum() + (run.weights @ PROBE).sum()

    evaluate = jax.jit(jax.value_and_grad(outputs, range(4)))
    gradients = jax.device_get(evaluate(*INPUTS)[1])
    for index, gradient in enumerate(gradients):
        direction = np.random.default_rng(index).normal(size=np.shape(INPUTS[index]))
        up, down = (
            evaluate(
                *[x + sign * 1e-7 * direction if i == index else x for i, x in enumerate(INPUTS)]
            )[0]
            for sign in (1, -1)
        )
        assert abs((gradient * direction).sum()) > 1e-3
        assert (gradient * direction).sum() == pytest.approx(float(up - down) / 2e-7, rel=1e-5)


def test_gradients_through_pieces_groups_snapshots_and_row_weights(x64):
    """The streams span three pieces, the users two groups, and one row is skipped for its NaN."""
    random, users, steps, experts = np.random.default_rng(0), USERS_IN_A_GRADIENT + 1, 131, 3
    agreement = np.tanh(random.normal(0, 1, (users, steps, experts)))
    agreement[0, 70, 1] = np.nan
    inputs = (
        agreement,
        random.uniform(0.2, 0.95, (users, steps)),
        random.uniform(1, 2, (users, experts)),
        np.full(users, 0.3),
        random.uniform(0.5, 2, (users, steps)),
    )

    def outputs(agreement, margin, prior, share, row_weights):
        options = {"prior": prior, "prior_share": share, "row_weights": row_weights}
        run = ist.simulate(agreement, 6, margin, weights_every=50, **options)
        squares = (run.scores**2).sum(1) + (run.snapshots**2).sum((1, 2))
        each = run.objective + run.weights @ PROBE[:experts] + squares
        return each.sum(), each

    # Users are independent, so one pair of runs can move a different input for each user.
    moved = np.arange(users) % len(inputs)
    directions = [(random.normal(size=x.shape).T * (moved == at)).T for at, x in enumerate(inputs)]
    evaluate = jax.jit(jax.grad(outputs, range(len(inputs)), has_aux=True))
    (gradients, _), (_, up), (_, down) = (
        jax.device_get(evaluate(*(x + step * d for x, d in zip(inputs, directions, strict=True))))
        for step in (0, 1e-7, -1e-7)
    )
    for at, (gradient, direction) in enumerate(zip(gradients, directions, strict=True)):
        slope = (gradient * direction).sum()
        assert abs(slope) > 1e-3
        assert slope == pytest.approx((up - down)[moved == at].sum() / 2e-7, rel=1e-5)


def test_settled_weights_have_the_gradient_of_their_vertex():
    def first_weight(a):
        state, _ = ist.step(ist.init(2, 2), jnp.array([-a, 0.5]), margin=0.0, max_pivots=0)
        return ist.weights(ist.settle(state))[0]

    # Settling moves weight off the first expert until the row is tight, at 0.5 / (a + 0.5).
    assert jax.jit(jax.value_and_grad(first_weight))(0.75) == pytest.approx((0.4, -0.32), rel=1e-5)


@pytest.mark.skipif(
    "fusion_emitters=false" in os.environ.get("XLA_FLAGS", ""),
    reason="XLA's older emitter aborts on this program, so test_default_flags.py runs it",
)
def test_a_second_derivative_is_the_vertexs_own():
    def first_weight(a):
        return ist.simulate(jnp.array([[[a, -0.5], [-0.2, 0.1]]]), margin=0.0).weights[0, 0]

    # The first row is tight, so the weight is 0.5 / (a + 0.5).
    assert float(jax.jit(jax.grad(jax.grad(first_weight)))(0.5)) == pytest.approx(1.0, rel=1e-5)


def test_a_hessian_of_faint_scores_over_pieces_matches_finite_differences(x64):
    rows, direction = np.tanh(np.random.default_rng(0).normal(size=(2, 1, 70, 3)))

    def scores(z):
        return ist.simulate(1e-4 * (rows + z * direction), 5, 1e-4 * (0.3 + z)).scores.sum()

    derivatives = jax.jit(lambda z: jax.jvp(jax.value_and_grad(scores), [z], [1.0]))
    ((_, first), (_, second)), up, down = (
        derivatives(0.0),
        derivatives(1e-7)[0],
        derivatives(-1e-7)[0],
    )
    np.testing.assert_allclose([first, second], np.subtract(up, down) / 2e-7, rtol=1e-5)
