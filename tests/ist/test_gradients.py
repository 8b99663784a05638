import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxcl import ist
from jaxcl._core.streams import GROUP

random = np.random.default_rng(3)
INPUTS = (
    np.tanh(random.normal(0.2, 1, (2, 25, 5))),
    random.uniform(0.2, 0.5, (2, 25)),
    random.uniform(1, 2, 5),
    np.array(0.3),
)
PROBE = random.normal(size=25)


@pytest.mark.parametrize("history", [False, True])
def test_gradients_match_finite_differences(x64, history):
    def outputs(agreement, margin, prior, share):
        gate = None if history else ist.Gate(5, 1)
        run = ist.simulate(
            agreement, 8, margin, history=history, prior=prior, prior_share=share, gate=gate
        )
        scores = (run.scores @ PROBE).sum() if history else 0
        return run.objective.sum() + (run.weights @ PROBE[:5]).sum() + scores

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
    random = np.random.default_rng(0)
    agreement = np.tanh(random.normal(0, 1, (GROUP + 1, 131, 3)))
    agreement[0, 70, 1] = np.nan
    inputs = agreement, random.uniform(0.5, 2, agreement.shape[:2]), np.array(0.3)

    def outputs(agreement, row_weights, share):
        options = {"row_weights": row_weights, "prior_share": share, "weights_every": 50}
        run = ist.simulate(agreement, 6, 0.95, **options)
        return run.objective.sum() + (run.scores**2).sum() + (run.snapshots**2).sum()

    evaluate = jax.jit(jax.value_and_grad(outputs, range(3)))
    for index, gradient in enumerate(jax.device_get(evaluate(*inputs)[1])):
        step = 1e-9 * random.normal(size=gradient.shape)
        up, down = (
            evaluate(*inputs[:index], inputs[index] + sign * step, *inputs[index + 1 :])[0]
            for sign in (1, -1)
        )
        assert float((gradient * step).sum()) == pytest.approx(float(up - down) / 2, rel=1e-3)


def test_settled_weights_have_the_gradient_of_their_vertex():
    def first_weight(a):
        state, _ = ist.step(ist.init(2, 2), jnp.array([-a, 0.5]), margin=0.0, max_pivots=0)
        return ist.weights(ist.settle(state))[0]

    # Settling moves weight off the first expert until the row is tight, at 0.5 / (a + 0.5).
    assert jax.value_and_grad(first_weight)(0.75) == pytest.approx((0.4, -0.32), rel=1e-5)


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
