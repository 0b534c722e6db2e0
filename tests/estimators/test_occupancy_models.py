"""Grid bins, feature maps and occupancy models, against NumPy and SciPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, special, stats

import occupax as ox
from occupax.core.criterion import Criterion
from occupax.core.env_spaces import EnvSpaces
from occupax.estimators.occupancy_models.domain import Domain
from occupax.estimators.occupancy_models.features import as_feature_map_spec
from occupax.estimators.occupancy_models.models import LinearModel, SoftmaxModel
from occupax.utilities.bins import MAX_BINS, build_observation_bins, hash_cells
from occupax.utilities.context import BindingContext

ACTION_SPACE = Discrete(2)


def make_bins(space, sample=None, action_space=ACTION_SPACE, actions=False, dimensions=None):
    context = BindingContext(
        EnvSpaces.from_gymnasium(space, action_space), Criterion(0.9), {}, observation_sample=sample
    )
    bins = build_observation_bins(context, "entropy", actions=actions, dimensions=dimensions)
    return bins, context


def make_steps(context, observations, **fields):
    zero_steps = context.make_zero_steps(len(observations))
    return ox.Step(**vars(zero_steps) | {"observation": np.asarray(observations), **fields})


def test_grid_bins_match_numpy_histogram_on_bounded_box():
    low = np.array([-1.2, -0.07], np.float32)
    high = np.array([0.6, 0.07], np.float32)
    points = np.vstack([np.random.default_rng(0).uniform(low, high, (500, 2)), low, high])
    bins, context = make_bins(Box(low, high), points[:50] / 4)
    actual = np.bincount(bins.compute_indices(make_steps(context, points)), minlength=bins.size)
    np.testing.assert_array_equal(actual, np.histogramdd(points, 32)[0].ravel())


@settings(max_examples=25, derandomize=True, deadline=None)
@given(
    bounds=st.sampled_from([(-np.inf, np.inf), (0, np.inf), (-1e6, 1e6)]),
    scale=st.sampled_from([1e-2, 1.0, 37.0]),
    seed=st.integers(0, 9),
)
def test_grid_bins_scale_to_samples_and_extend_beyond_them(bounds, scale, seed):
    sample = scale * (5 + np.random.default_rng(seed).normal(size=(400, 2)))
    bins, context = make_bins(Box(*bounds, (2,)), sample)
    assert 3 < len(np.unique(bins.compute_indices(make_steps(context, sample)))) < 200
    distant_points = np.outer(np.arange(400), [10, 20]) * scale
    assert len(np.unique(bins.compute_indices(make_steps(context, distant_points)))) == 400


def test_hash_cells_has_no_collisions_among_neighbors():
    cells = np.indices((100, 100)).reshape(2, -1).T - 30
    assert len(np.unique(hash_cells(cells, MAX_BINS))) == len(cells)


def test_hashed_bins_distinguish_states_of_large_discrete_space():
    bins, context = make_bins(Discrete(10**8), np.arange(9)[:, None])
    assert bins.size == MAX_BINS
    assert (
        len(np.unique(bins.compute_indices(make_steps(context, 10**8 - 1 - np.arange(999))))) == 999
    )


def test_grid_bins_use_requested_dimensions_and_widths():
    bins, context = make_bins(MultiDiscrete([3, 4, 10]), dimensions={-1: 5, 0: 1})
    codes = np.ravel_multi_index(([2, 2, 0], [0, 3, 1], [4, 0, 5]), (3, 4, 10))
    assert (bins.size, bins.compute_indices(make_steps(context, codes)).tolist()) == (6, [2, 2, 3])
    for invalid_dimensions in ([3], [0, -3], [], [0.5], "x", [True]):
        with pytest.raises(ox.InputError, match="from 0 to 2"):
            make_bins(MultiDiscrete([3, 4, 10]), dimensions=invalid_dimensions)


def test_grid_bins_clip_continuous_actions_and_omit_absorbing_steps():
    bins, context = make_bins(Discrete(1), action_space=Box(10, 20, (1,)), actions=True)
    steps = make_steps(context, np.zeros(3, int), action=np.array([[-7.0], [0.01], [7.0]]))
    assert bins.compute_indices(steps).tolist() == [0, 32, 63]
    absorbing_steps, _ = steps.build_absorbing_transitions(context.env_spaces, True)
    assert bins.compute_indices(absorbing_steps).tolist() == [-1] * 3


def make_grid_domain(actions=False):
    bins, context = make_bins(MultiDiscrete([5, 6]), actions=actions)
    domain = Domain.from_bins(bins, context.env_spaces)
    return domain, domain.enumerate_points(), np.random.default_rng(0).exponential(size=domain.size)


def fit_and_predict(model, points, masses, update_count=1):
    @jax.jit
    def fit_model(model):
        def update_weights(_, weights):
            statistics = model.add_statistics(
                weights, jnp.zeros(model.size), points, jnp.asarray(masses)
            )
            return model.update(weights, statistics, masses.sum(), 1.0)

        return model.predict_occupancy(
            jax.lax.fori_loop(0, update_count, update_weights, model.init()), points
        )

    return np.asarray(fit_model(model))


def compute_quadratic_features(cell):
    return jnp.array([1, cell[0], cell[1], cell[0] * cell[1], cell[1] ** 2])


@pytest.mark.parametrize(
    "features", ["one-hot", ox.Radial(6), ox.Fourier(4), compute_quadratic_features]
)
def test_linear_model_matches_least_squares(features):
    domain, points, masses = make_grid_domain(actions=True)
    basis = as_feature_map_spec(features).bind(domain)
    design = np.asarray(
        jax.jit(jax.jacfwd(lambda w: basis.compute_inner_products(w, points)))(np.zeros(basis.size))
    )
    expected = design @ np.linalg.lstsq(design, masses)[0]
    np.testing.assert_allclose(
        fit_and_predict(LinearModel(basis), points, masses), expected, atol=5e-3
    )


def test_tile_map_averages_tiling_histograms():
    domain, points, masses = make_grid_domain()
    basis = ox.Tiles(2, widest=3).bind(domain)
    tile = np.unique((points + basis.offsets[0]) // 3, axis=0, return_inverse=True)[1]
    coarse = (np.bincount(tile, masses) / np.bincount(tile))[tile]
    np.testing.assert_allclose(
        fit_and_predict(LinearModel(basis), points, masses), (coarse + masses) / 2, 1e-5
    )


def test_softmax_model_maximizes_likelihood():
    domain, points, masses = make_grid_domain()
    masses *= np.exp(np.asarray(points[:, 1]))
    design = np.array(jax.vmap(compute_quadratic_features)(points), float)
    expected = optimize.minimize(lambda w: -masses @ special.log_softmax(design @ w), np.zeros(5)).x
    actual = fit_and_predict(
        SoftmaxModel.from_feature_map(as_feature_map_spec(compute_quadratic_features).bind(domain)),
        points,
        masses,
        30,
    )
    np.testing.assert_allclose(actual / masses.sum(), special.softmax(design @ expected), atol=1e-3)


def test_mixture_model_finds_modes_outside_initial_window():
    sample = np.random.default_rng(0).normal(size=(99, 1))
    bins, context = make_bins(Box(-np.inf, np.inf, (1,)), sample, dimensions={0: 1})
    cells = np.arange(900, 1_100)
    expected = 3 * stats.norm(950, 4).pdf(cells) + 7 * stats.norm(1_040, 9).pdf(cells)
    model = ox.GaussianMixture(4).bind(Domain.from_bins(bins, context.env_spaces))
    actual = fit_and_predict(model, np.column_stack([cells, 0 * cells]), expected, 200)
    assert np.abs(actual - expected).sum() < 0.02 * expected.sum()
