import jax
import numpy as np
import pytest

from jaxcl import ist

random = np.random.default_rng(3)
INPUTS = (
    np.tanh(random.normal(0.2, 1, (2, 25, 5))),
    random.uniform(0.2, 0.5, (2, 25)),
    random.uniform(1, 2, 5),
    0.3,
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
    gradients = evaluate(*INPUTS)[1]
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
