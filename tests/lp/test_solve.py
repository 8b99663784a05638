"""Single programs against HiGHS. Nearly all share one shape, so that few solvers are compiled."""

import functools

import jax
import numpy as np
import pytest
import scipy.optimize
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import jaxcl
from benchmarks.common import awkward_programs, programs
from benchmarks.common.awkward_programs import ROWS, VARIABLES
from jaxcl import lp
from jaxcl._core.batching import lockstep_everywhere

COUNT = 24
TOLERANCE = {"float32": 2e-4, "float64": 1e-8, "lockstep": 2e-4}
each_way = pytest.mark.parametrize("way", TOLERANCE)
each_kind = pytest.mark.parametrize("kind", awkward_programs.KINDS)
drawn = functools.cache(functools.partial(awkward_programs.draw, count=COUNT))


def solve(batch, way="float32", **options):
    """Solve in one precision, or in float32 by the program for accelerators."""
    with jax.enable_x64(way == "float64"), lockstep_everywhere(way == "lockstep"):
        return jax.device_get(lp.solve(batch.program(), **options))


@each_way
@each_kind
def test_programs_reach_the_optimum_or_say_that_there_is_none(kind, way):
    batch, optima = drawn(kind)
    done = solve(batch, way)
    assert done.x.dtype == ("float64" if way == "float64" else "float32")
    assert_array_equal(done.status, programs.statuses(optima))
    assert programs.errors(batch, optima, done.x, done.objective).max() < TOLERANCE[way]


@each_way
@each_kind
def test_units_from_millionths_to_millions_change_nothing(kind, way):
    batch, optima = drawn(kind)
    scaled, x_units, objective_units = awkward_programs.in_other_units(batch, powers=6)
    done = solve(scaled, way)
    assert_array_equal(done.status, programs.statuses(optima))
    errors = programs.errors(batch, optima, done.x / x_units, done.objective / objective_units)
    assert errors.max() < TOLERANCE[way]


@pytest.mark.parametrize("kind", ["mixed", "degenerate", "redundant", "regression"])
def test_the_duals_prove_the_optimum(kind):
    batch, optima = drawn(kind)
    solvable = np.isfinite(optima)
    duals = solve(batch, "float64").duals[solvable]
    cost, a, b, below, above, lower, upper = batch.at(solvable)
    assert ((-above - 1e-9 <= duals) & (duals <= below + 1e-9)).all()
    # Any such duals bound the objective from below, by the least of a linear function over a box.
    slopes = cost - np.einsum("pr,prv->pv", duals, a)
    corner = np.select([slopes > 1e-9, slopes < -1e-9], [lower, upper])
    assert_allclose((duals * b).sum(1) + (slopes * corner).sum(1), optima[solvable], atol=1e-8)


def test_a_hot_start_saves_pivots_and_any_start_gives_the_optimum():
    batch, _ = drawn("regression")
    first = solve(batch)
    assert not solve(batch, state=first.state).pivots.any()

    moved = batch._replace(b=batch.b + np.random.default_rng(0).normal(0, 0.1, batch.b.shape))
    hot, cold = solve(moved, state=first.state), solve(moved)
    assert_allclose(hot.objective, cold.objective, rtol=2e-4)
    assert hot.pivots.sum() < cold.pivots.sum() / 4

    # Another program's basis may be singular here, or hold a bound that is now infinite.
    state = first.state
    for kind in awkward_programs.KINDS:
        batch, optima = drawn(kind)
        done = solve(batch, state=state)
        assert_array_equal(done.status, programs.statuses(optima))
        assert programs.errors(batch, optima, done.x, done.objective).max() < TOLERANCE["float32"]
        state = done.state


def test_a_solve_that_runs_out_of_pivots_says_so_and_can_go_on():
    batch, optima = drawn("regression")
    short = solve(batch, max_pivots=2)
    assert (short.status == lp.Status.PIVOT_LIMIT).all()
    assert short.pivots.max() <= 2
    assert_allclose(solve(batch, state=short.state).objective, optima, rtol=2e-4)


FAULTS = [
    *((field, nan, lp.Status.NOT_FINITE) for field in programs.Arrays._fields),
    ("cost", inf, lp.Status.NOT_FINITE),
    ("a", -inf, lp.Status.NOT_FINITE),
    ("b", inf, lp.Status.NOT_FINITE),
    ("below", -1, lp.Status.NEGATIVE_SLOPE),
    ("above", -inf, lp.Status.NEGATIVE_SLOPE),
    ("lower", 2e3, lp.Status.CROSSED_BOUNDS),
]


@each_way
def test_bad_input_flags_its_own_program_and_touches_no_other(way):
    batch = drawn("regression")[0]._replace(upper=np.full((COUNT, VARIABLES), 1e3))
    damaged, huge = batch.astype(float), 1e301 if way == "float64" else 1e31
    faults = [*FAULTS, ("cost", -huge, lp.Status.NOT_FINITE), ("above", huge, lp.Status.NOT_FINITE)]
    for index, (field, value, _) in enumerate(faults):
        getattr(damaged, field)[index : index + 1].flat[3] = value
    clean, done, bad = solve(batch, way), solve(damaged, way), len(faults)
    assert done.status[:bad].tolist() == [status for *_, status in faults]
    assert np.isnan(done.x[:bad]).all()
    assert np.isnan(done.objective[:bad]).all()
    jax.tree.map(lambda ours, theirs: assert_array_equal(ours[bad:], theirs[bad:]), done, clean)
    assert all(lp.Status(int(status)).message for status in done.status)


def test_linprog_means_what_scipys_does():
    random = np.random.default_rng(0)
    c, A = random.normal(size=(COUNT, VARIABLES)), random.normal(size=(COUNT, ROWS, VARIABLES))
    b = A.sum(2) / 4 + random.random((COUNT, ROWS)) * (np.arange(ROWS) < ROWS - 2)
    given = c, A[:, :-2], b[:, :-2], A[:, -2:], b[:, -2:]
    bounds = [(None, 2), (0, None), (None, None), (-1, inf), (0.25, 0.25), (0, 1)]
    done = jax.device_get(lp.linprog(*given, bounds))
    assert not done.status.any()
    for index, own in enumerate(zip(*given, strict=True)):
        expected = scipy.optimize.linprog(*own, bounds)
        marginals = np.r_[expected.ineqlin.marginals, expected.eqlin.marginals]
        assert_allclose(done.x[index], expected.x, atol=1e-4)
        assert_allclose(done.duals[index], marginals, rtol=1e-3, atol=1e-4)
    assert_array_equal(lp.linprog(*given, np.array(bounds)).x, done.x)  # an array that holds None


def test_integers_beyond_32_bits_keep_their_size():
    batch, optima = drawn("regression")
    done = solve(batch._replace(b=(batch.b * 2**30).astype(np.int64)))
    assert_allclose(done.objective, optima * 2**30, rtol=2e-4)


def test_a_frame_with_columns_of_several_types_is_read_as_numbers():
    batch, optima = drawn("regression")
    done = solve(batch._replace(a=batch.a.astype(object)))  # as NumPy reads such a frame
    assert_allclose(done.objective, optima, rtol=2e-4)


def test_a_hot_start_can_be_saved(tmp_path):
    first = solve(drawn("regression")[0]).state
    jaxcl.save(first, tmp_path / "basis.jaxcl")
    assert_array_equal(jaxcl.load(tmp_path / "basis.jaxcl").sides, first.sides)


def test_a_program_needs_no_rows():
    done = lp.solve(lp.Program(np.array([[1.0, -2.0], [-1.0, 0.0]]), None, -1, (inf, 3)))
    assert done.status.tolist() == [0, lp.Status.UNBOUNDED]
    assert (done.x.tolist()[0], done.objective.tolist()) == ([-1, 3], [-7, -inf])


ONES = np.ones((4, 3))
WRONG_SHAPES = {
    "cost": lambda: lp.solve(lp.Program(1.0)),
    "a": lambda: lp.solve(lp.Program(ONES[0], lp.Rows(ONES.T, 0, 1, 1))),
    "b": lambda: lp.solve(lp.Program(ONES[0], lp.Rows(ONES, np.ones(3), 1, 1))),
    "below": lambda: lp.solve(lp.Program(ONES[0], lp.Rows(ONES, 0, np.ones(5), 1))),
    "lower": lambda: lp.solve(lp.Program(ONES[0], lower=np.zeros(4))),
    "A_ub": lambda: lp.linprog(ONES[0], ONES.T, np.ones(3)),
    "b_ub": lambda: lp.linprog(ONES[0], ONES, np.ones(3)),
    "b_eq": lambda: lp.linprog(ONES[0], ONES, np.ones((2, 4)), ONES, np.ones((3, 4))),
    "c": lambda: lp.linprog([[1, 2], [3]]),
    "above": lambda: lp.solve(lp.Program(ONES[0], lp.Rows(ONES, 0, 1, None))),
    "A_eq": lambda: lp.linprog(ONES[0], A_eq=ONES),
    "bounds": lambda: lp.linprog(ONES[0], bounds=[(0, 1)] * 4),
    "window": lambda: lp.simulate(lp.Program(ONES[0]), lp.Rows(ONES[None], 0, 1, 1)),
    "valid": lambda: lp.simulate(lp.Program(ONES[0]), lp.Rows(ONES[None], 0, 1, 1), 2, ONES[0]),
    "state": lambda: lp.solve(lp.Program(ONES[0]), solve(drawn("mixed")[0]).state),
}


@pytest.mark.parametrize("name", WRONG_SHAPES)
def test_a_wrong_shape_is_an_error_that_names_the_argument(name):
    with pytest.raises(ValueError, match=rf"(^|\.){name}\b"):
        WRONG_SHAPES[name]()


@pytest.mark.parametrize(("way", "tolerance"), [("float32", 1e-3), ("float64", 1e-6)])
def test_the_smaller_published_programs(way, tolerance, data_folder):
    """`benchmarks.lp` solves the larger ones too."""
    small = [each for each in programs.published(data_folder).values() if len(each[0].b) <= 104]
    batch = programs.stack(program.padded(104, 97) for program, _ in small)
    optima = np.array([optimum for _, optimum in small])
    done = solve(batch, way)
    assert len(small) == 9
    assert_array_equal(done.status, programs.statuses(optima))
    assert programs.errors(batch, optima, done.x, done.objective).max() < tolerance


def test_an_infeasible_program_is_not_solved_by_rounding_huge_terms(data_folder):
    """Far from the origin klein1 is nearly feasible. The order of its rows decides the path."""
    program, random = programs.published(data_folder)["klein1"][0], np.random.default_rng(0)
    empty = programs.without_rows(program.cost, program.lower, program.upper)
    orders = (random.permutation(len(program.b)) for _ in range(40))
    batch = programs.stack(empty.with_rows(*(x[order] for x in program[1:5])) for order in orders)
    assert set(solve(batch).status.tolist()) <= {lp.Status.INFEASIBLE, lp.Status.INACCURATE}
