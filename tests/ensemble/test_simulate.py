"""`ensemble.simulate` and its learners. The default committee's oracle is among the estimator's."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import brentq
from scipy.special import expit, softmax

import jaxcl
from jaxcl import ensemble, sharding
from jaxcl._core.batching import lockstep_everywhere
from jaxcl.ensemble import Committee, Hedge, Regression, Settings, Status
from jaxcl.ensemble._api import _with_settings
from jaxcl.ensemble._learner import project
from tests.estimators.samples import EXPERTS, ballots

USERS, STEPS, CLASSES = 5, 70, 3  # The streams span two pieces.
VOTES, Y = map(
    np.array, zip(*(ballots(STEPS, u, classes=3, users=1)[:2] for u in range(USERS)), strict=True)
)
SOFT = np.random.default_rng(0).dirichlet(np.ones(CLASSES), VOTES.shape)


def simulate(votes, y, classes=CLASSES, **options):
    """Return the run in NumPy, where looking at it compiles nothing."""
    return jax.device_get(ensemble.simulate(votes, y, classes, **options))


@pytest.mark.parametrize("contrasts", ["pairs", "tree"])
def test_it_is_the_estimator_as_a_function(contrasts):
    """Among hard votes many weights are optimal, and the two may take different ones."""
    run = simulate(VOTES, Y, contrasts=contrasts)
    model, users = jaxcl.PersonalizedEnsemble(contrasts=contrasts), np.arange(USERS).repeat(STEPS)
    model.partial_fit(VOTES.reshape(-1, EXPERTS), Y.ravel(), range(CLASSES), users)
    assert_allclose(run.weights, [model.weights(user) for user in range(USERS)], atol=0.03)
    assert_allclose((run.predictions != Y).mean(1), model.summary()["error"], atol=1.1 / STEPS)
    assert_array_equal(run.predictions, run.logits.argmax(2))
    assert not run.status.any()
    assert not run.bias.any()


def test_padding_pieces_devices_and_files_change_nothing(tmp_path):
    whole, early = simulate(VOTES, Y), np.arange(STEPS) < 15 * np.arange(USERS)[:, None]
    first = simulate(np.where(early[..., None], VOTES, 99), np.where(early, Y, -7), valid=early)
    assert first.status.tolist() == [Status.EMPTY, 0, 0, 0, 0]
    assert_array_equal(first.predictions < 0, ~early)
    jaxcl.save(first.state, tmp_path / "state")
    second = simulate(
        VOTES, Y, valid=~early, state=jaxcl.load(tmp_path / "state"), mesh=sharding.mesh()
    )
    assert_allclose(first.logits + second.logits, whole.logits, atol=1e-5)
    assert_allclose(second.weights, whole.weights, atol=1e-6)
    assert not second.status.any()


def test_a_bad_row_is_skipped_and_flagged_and_disturbs_nobody():
    votes, y, late = VOTES.copy(), Y.copy(), np.arange(STEPS) >= 30
    votes[0, late, 1], votes[1, late, 1], y[2, late], y[3, late] = CLASSES, -2, CLASSES, -1
    run, clean = (
        simulate(votes, y),
        simulate(VOTES, Y, valid=~late | (np.arange(USERS) == 4)[:, None]),
    )
    assert run.status.tolist() == [*[Status.BAD_CLASS] * 4, 0]
    assert_array_equal(run.weights, clean.weights)
    assert (run.predictions[:2, late] == -1).all()
    assert (run.predictions[2:] >= 0).all()

    shares, weights = SOFT.copy(), np.ones(Y.shape)
    shares[0, 3, 0], shares[1, 3, 0], weights[2, 3], weights[3] = np.nan, 0.5, -1, 3e38
    run = simulate(shares, Y, settings=Hedge(), row_weights=weights)
    flags = [Status.NOT_FINITE, Status.BAD_CLASS, Status.BAD_WEIGHT]
    assert run.status[np.r_[:3, 4]].tolist() == [*flags, 0]
    assert np.isfinite(run.logits[:3]).all()
    assert (
        simulate(shares, Y, settings=Hedge(np.nan), row_weights=weights).status & Status.DIVERGED
    ).all()


def test_steps_in_peoples_own_loop_are_the_same():
    settings = Committee((Hedge(), ensemble.Averaged(ensemble.Logistic())))
    run = simulate(VOTES, Y, settings=settings, weights_every=STEPS // 2)

    @jax.jit
    @jax.vmap
    def user(votes, y):
        start = ensemble.init(EXPERTS, CLASSES, settings=settings)
        return jax.lax.scan(lambda state, row: ensemble.step(state, *row), start, (votes, y))

    state, info = jax.device_get(user(VOTES, Y))
    assert_allclose(info.logits, run.logits, atol=1e-5)
    assert_allclose(ensemble.weights(state), run.snapshots[:, 1], atol=1e-6)


def test_a_signed_committee_of_other_learners_equals_its_definition():
    members = ensemble.Unsigned(Hedge(0.7)), Regression((3.0, 20.0), (1.0, 0.0), 0.9, 4.0)
    shares, y = SOFT[..., :2], Y % 2
    run = simulate(shares, y, 2, signed=True, settings=Committee(members, 0.5, 0.95, 4.0))

    mistakes, losses, surprise = np.zeros(EXPERTS), np.zeros(3), np.zeros(2)
    free = np.outer([1, 0], np.r_[np.full(EXPERTS, 1 / EXPERTS), 0])
    for step in range(STEPS):
        row = np.r_[shares[0, step] @ [1, -1], 1] * (1 - 2 * y[0, step])
        proposals = np.vstack([np.r_[softmax(np.log(0.7) * mistakes), 0], free])
        chance = expit(4 * softmax(-0.5 * losses) @ proposals @ row)
        assert softmax(run.logits[0, step])[y[0, step]] == pytest.approx(chance, abs=1e-4)
        losses = 0.95 * losses - np.log(expit(4 * proposals @ row))
        mistakes += (1 - row[:-1]) / 2
        slope = expit(-4 * free @ row)
        surprise = 0.9 * surprise + slope**2
        free += np.outer([3, 20] * slope / np.sqrt(1 + surprise) / (4 * len(row)), row)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Leader(ensemble.Learner):
    """All the weight is on the expert who has been right most often."""

    def init(self, prior):
        return prior

    def step(self, state, row):
        return state + row.agreement, None

    def weights(self, state):
        return jax.nn.one_hot(state.argmax(), state.size)


def test_a_learner_of_peoples_own_runs_but_is_not_saved(tmp_path):
    run = simulate(VOTES, Y, settings=Leader())
    assert_array_equal(run.weights[..., 0], 1)
    with pytest.raises(TypeError, match="Leader"):
        jaxcl.save(run.state, tmp_path / "state")
    assert not list(tmp_path.iterdir())


def test_a_grid_of_settings_is_one_vmap_and_new_values_compile_nothing(compilations):
    def logits(trust, margin):
        return simulate(VOTES, Y, settings=Settings(trust=trust, margins=(margin, 0.8))).logits

    grid = [0.1, 3.0], [0.6, 0.9]
    first = logits(0.1, 0.6)
    compilations.clear()
    second = logits(3.0, 0.9)
    assert not compilations
    assert abs(first - second).max() > 0.1
    assert_allclose(jax.vmap(logits)(*map(jnp.array, grid)), [first, second], atol=1e-3)


def test_gradients_match_finite_differences(x64):
    random = np.random.default_rng(0)
    settings = jax.tree.map(np.float64, Settings(margins=(0.2, 0.1), prior_shares=(0.5, 0.1)))
    given = settings, 0.9 * SOFT[:2], random.uniform(0.5, 2, (2, STEPS))

    @jax.jit
    @jax.value_and_grad
    def loss(given):
        settings, shares, weights = given
        run = simulate(shares, Y[:2], signed=True, settings=settings, row_weights=weights, window=8)
        return jnp.sin(run.logits).sum() + (run.weights**2).sum()

    (leaves, structure), gradients = jax.tree.flatten(given), jax.tree.leaves(loss(given)[1])
    for index, gradient in enumerate(jax.device_get(gradients)):
        step = 1e-7 * (1 + random.random(gradient.shape))
        up, down = (
            loss(
                structure.unflatten(
                    [*leaves[:index], leaves[index] + sign * step, *leaves[index + 1 :]]
                )
            )[0]
            for sign in (1, -1)
        )
        assert float((gradient * step).sum()) == pytest.approx(
            float(up - down) / 2, rel=1e-4, abs=1e-12
        )
    # Only the least averaging rate has none: it takes longer streams to matter.
    assert sum(not gradient.any() for gradient in gradients) == 1


@pytest.mark.parametrize("lockstep", [False, True])
def test_projection_finds_the_nearest_weights(lockstep):
    points = np.random.default_rng(0).normal(size=(6, 40)) * np.logspace(-3, 2, 6)[:, None]
    points = np.r_[points, points.round(), 1e3 + points].astype(np.float32)
    with lockstep_everywhere(lockstep):
        found = np.asarray(jax.jit(project)(points))
    for weights, point in zip(found, points.astype(float), strict=True):
        level = brentq(lambda t, p=point: (p - t).clip(0).sum() - 1, point.min() - 2, point.max())
        assert_allclose(weights, (point - level).clip(0), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"votes": VOTES[0]}, "votes"),
        ({"votes": SOFT[..., :2]}, "classes=3"),
        ({"y": Y[0]}, "y must"),
        ({"classes": 1}, "classes"),
        ({"signed": "yes"}, "signed"),
        ({"settings": {"trust": 1}}, "settings"),
        ({"settings": Hedge((0.5, 0.9))}, "Committee"),
        ({"settings": Hedge(), "window": 5}, "window"),
        ({"settings": Settings(margins=(0.1, 0.2, 0.3))}, "as many prior_shares"),
        ({"contrasts": "all"}, "contrasts"),
        ({"window": 0}, "window"),
        ({"row_weights": np.ones(3)}, "row_weights"),
    ],
)
def test_bad_arguments_are_named(options, named):
    with pytest.raises(ValueError, match=named):
        simulate(**{"votes": VOTES, "y": Y, **options})


@pytest.mark.parametrize(
    "options",
    [
        {"signed": True},
        {"classes": 4},
        {"window": 5},
        {"settings": Settings(rates=(1.0,))},
        {"settings": Settings(prior_shares=(0.1, 0.0))},
    ],
)
def test_options_that_contradict_a_state_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        simulate(VOTES, Y, state=ensemble.init(EXPERTS, CLASSES), **options)


def test_traced_prior_shares_that_contradict_a_state_are_flagged():
    state = simulate(VOTES, Y).state

    def status(shares):
        return _with_settings(state, Settings(prior_shares=shares)).status

    found = jax.vmap(status)(jnp.array([[0.5, 0.0], [0.5, 0.1]]))
    assert np.unique(found, axis=1).tolist() == [[0], [Status.BAD_PRIOR]]
