"""The sampler is exact. `pytest -m slow` runs the long versions."""

from functools import partial

import geweke
import jax
import jax.numpy as jnp
import pytest

from jaxfm.solvers import gibbs, hierarchy, latents, noise, side_prior

# A case has under 70 statistics, so a correct sampler passes 99.5% of the time.
LIMIT = 4.0


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.ci
@pytest.mark.parametrize("case", ["probit", slow("ordinal"), slow("side")])
def test_the_step_keeps_the_joint_distribution(case):
    assert geweke.worst(geweke.z_scores(case, chains=1500, sweeps=6))[0] < LIMIT


@pytest.mark.slow
@pytest.mark.parametrize("case", geweke.CASES)
def test_many_steps_keep_the_joint_distribution(case):
    assert geweke.worst(geweke.z_scores(case, chains=12_000, sweeps=16))[0] < LIMIT


def overrelax_with_full_noise(draw, precision, moment, current, normals, overrelaxation, rounding):
    return draw(
        precision, moment, current, normals / jnp.sqrt(1 - overrelaxation**2), overrelaxation, rounding
    )


def move_field_without_prior(draw, outer, *rest):
    return draw(3 * outer, *rest)


def scale_pairs_without_prior(draw, model, factor_scale, *rest):
    return draw(model, 0 * factor_scale, *rest)


def drop_a_degree_of_freedom(shapes, model, count):
    return shapes(model, count - 1)


def accept_every_improvement(draw, probit, cuts, scale, normals, is_starting, is_free):
    return draw(probit, cuts, scale, normals, jnp.array(True), is_free)


def overrelax_latents_without_memory(draw, probit, move, latent, normals, overrelaxation):
    return draw(
        probit, move, probit.score + move.before.quantile(0 * normals) / probit.root, normals, overrelaxation
    )


def undercount_rows(draw, shape, count, squares, normals):
    return draw(shape, count / 2, squares, normals)


def stretch_without_prior(draw, own, squares, pull, precision, scale_ratio, normals):
    return draw(own, squares, pull, precision, scale_ratio / 2, normals)


@pytest.mark.parametrize(
    ("case", "module", "name", "sabotage"),
    [
        pytest.param(
            "regression",
            gibbs,
            "draw_gaussian",
            overrelax_with_full_noise,
            marks=[pytest.mark.slow, pytest.mark.ci],
        ),
        slow("regression", hierarchy, "draw_field_move", move_field_without_prior),
        slow("regression", hierarchy, "draw_pair_gain", scale_pairs_without_prior),
        slow("regression", hierarchy, "gamma_shapes", drop_a_degree_of_freedom),
        slow("ordinal", latents, "draw_cuts", accept_every_improvement),
        slow("probit", latents, "draw_latents", overrelax_latents_without_memory),
        slow("noise_by", noise, "draw_noise_shape", undercount_rows),
        slow("side", side_prior, "draw_stretch", stretch_without_prior),
    ],
)
def test_a_sabotaged_step_is_rejected(monkeypatch, request, case, module, name, sabotage):
    monkeypatch.setattr(module, name, partial(sabotage, getattr(module, name)))
    # A new function, as jit would hand back the sound step from its cache.
    step = jax.jit(lambda *arguments: gibbs.step.__wrapped__(*arguments), static_argnums=(0, 1))
    chains = 1500 if request.node.get_closest_marker("ci") else 12_000
    assert geweke.worst(geweke.z_scores(case, chains, sweeps=6, step=step))[0] > LIMIT
