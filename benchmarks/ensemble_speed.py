"""What the committee costs beside one tableau, on one core, and what gradients cost."""

import functools
import multiprocessing

import jax
import numpy as np

from benchmarks.common import harness
from benchmarks.common.users import ballots, streams
from jaxcl import ensemble, ist

STEPS = 1000


def committee(_):
    row = harness.table(
        "µs for a row of one contrast, exact, window 100",
        *(
            "users",
            "experts",
            "classes",
            "signed",
            "one tableau",
            "ensemble",
            "ratio",
            "compile, s",
        ),
    )
    for users, experts, classes, signed in [
        (64, 20, 2, False),
        (64, 20, 2, True),
        (16, 20, 6, False),
        (4, 187, 2, False),
    ]:
        agreement = streams(users, STEPS, experts)
        simulate = functools.partial(ensemble.simulate, classes=classes, signed=signed)
        many, compiling = harness.compiled(simulate, *ballots(agreement, classes))
        times = harness.race({"one": harness.compiled(ist.simulate, agreement)[0], "many": many}, 7)
        one, each = np.divide(list(times.values()), [1, classes * (classes - 1) / 2])
        figures = (f"{1e6 * took / users / STEPS:.1f}" for took in (one, each))
        row(users, experts, classes, signed, *figures, f"{each / one:.2f}", f"{compiling:.0f}")


def one_gradient(name, users):
    """Seconds for the value and for its gradient, and the most memory that the process held."""
    agreement = streams(users, STEPS)
    if name == "ist":
        given = [agreement * jax.random.uniform(jax.random.key(0), (STEPS, 20), minval=0.5)]

        def loss(agreement):
            return jax.nn.softplus(-ist.simulate(agreement).scores).mean()
    else:
        given = [ensemble.Settings(), *ballots(agreement, 2)]

        def loss(settings, votes, y):
            logits = ensemble.simulate(votes, y, 2, settings=settings).logits
            return -(jax.nn.log_softmax(logits) * jax.nn.one_hot(y, 2)).mean()

    value, _ = harness.seconds(harness.compiled(loss, *given)[0])
    took, gradient = harness.seconds(harness.compiled(jax.grad(loss), *given)[0])
    if not all(np.isfinite(leaf).all() and leaf.any() for leaf in jax.tree.leaves(gradient)[:2]):
        raise RuntimeError("the gradient is zero or not finite")
    return value, took, harness.peak_gib()


def gradients(arguments):
    row = harness.table(
        f"Gradients for {arguments.users:,} users, {STEPS:,} steps and 20 experts",
        *("of", "with respect to", "value, s", "gradient, s", "the process's peak, GiB"),
    )
    for name, of, wrt in [("ist", "scores", "agreements"), ("ensemble", "logits", "settings")]:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            figures = pool.apply(one_gradient, (name, arguments.users))
        row(f"`{name}.simulate`'s {of}", wrt, *(f"{each:.2f}" for each in figures))


PARTS = {part.__name__: part for part in (committee, gradients)}


def main(arguments):
    for part in arguments.parts:
        PARTS[part](arguments)


if __name__ == "__main__":
    harness.run(main, quick={"users": 100}, one_core=True, users=2000, parts=list(PARTS))
