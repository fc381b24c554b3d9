"""The blocked Gibbs sampler. `step` is one whole sweep, hyperparameters included."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, UInt32

from jaxfm.checks import check_whole
from jaxfm.mesh import on_each_device, place, sum_rows
from jaxfm.models import Model
from jaxfm.models.fm import FM, FMParams, Pool
from jaxfm.solvers import hierarchy, latents, noise, side, side_prior, sweep, variates
from jaxfm.solvers.gaussian import apply, draw_gaussian
from jaxfm.solvers.hierarchy import Hierarchy
from jaxfm.solvers.plan import padded_features
from jaxfm.solvers.problem import Draw, Figures, Problem, Run, derive_key, filled
from jaxfm.solvers.sampler import Sampler
from jaxfm.solvers.sweep import Block, Cache, Carry, Evidence, Training, Working
from jaxfm.tasks import Binary, Ordinal, Regression, Task, ordinal

OVERRELAXATION = -0.8
# With a rare label the latents say far more than the labels do, and hold the weights back all the more.
RARE_SHARE, RARE_OVERRELAXATION, RARE_SWEEPS = 0.02, -0.96, 3
FIXED_PRIOR_SWEEPS = 2  # overrelaxation stalls from a random start, so these find a good one first
START_SWEEPS = 5  # from here on every move leaves the posterior unchanged
MOST_COPIES = 2**27


@dataclass(frozen=True)
class Gibbs(Sampler):
    """Draws from the posterior of `jaxfm.bayes.model`, a set of features at a time.

    Attributes:
        warmup: steps to discard, after the 5 sweeps that start a chain and are not exact.
        draws: steps to keep, in each chain.
        chains: independent chains. They advance in step, and a mesh runs them side by side.
        max_bytes: the memory for kept draws. More than fit are thinned.
        thin: sweeps in a step. By default it is 1, but 3 if a binary label is under 2% of the rows, and up
            to 5 on data so small that sweeps are nearly free.
        extra_start: whether the sweeps that start a chain come on top of `warmup`. If not, they are its
            first steps, so that every step is `thin` sweeps; draws kept from among them are not exact.
    """

    warmup: int = 50
    draws: int = 200
    thin: int | None = None
    extra_start: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.thin is not None:
            check_whole(self, thin=1)

    @classmethod
    def fits(cls, model: Model, task: Task) -> bool:
        return (
            isinstance(model, FM) and type(task) in (Regression, Binary, Ordinal) and task != Binary("logit")
        )

    def explain_divergence(self, step: int) -> str:
        return f"Gibbs overflowed float32 by sweep {step}: scale down the unscaled columns, or the weights."

    def prepare(self, problem: Problem) -> Run:
        if not isinstance(problem.task, Regression):
            problem = _with_weights_as_copies(problem)
        data, model, task = make_data(problem), problem.model, type(problem.task)
        sweeps = self.thin or max(_free_sweeps(problem), RARE_SWEEPS * _has_rare_label(problem))
        sweep_once = on_each_device(problem.mesh, step, model, task)
        advance = partial(_repeat, sweep_once, sweeps, START_SWEEPS * self.extra_start)
        return Run(partial(init, problem, data), advance, data, partial(as_draw, task))


class Data(NamedTuple):
    training: Training
    field_size: Float[Array, " fields"]  # the features that have rows
    row_numbers: UInt32[Array, " slots"]  # which a probit's noise is tied to; empty for a regression
    noise_ids: tuple[Int[Array, " slots"], ...]  # each row's feature in each `noise_by` column
    is_noise_id: Float[Array, "columns features"]
    overrelaxation: Float[Array, ""]
    side: side.Layout | None


class State(NamedTuple):
    params: FMParams
    hierarchy: Hierarchy
    noise_precision: Float[Array, ""]
    noise_weights: Float[Array, " features"]  # empty without `noise_by`
    noise_shape: Float[Array, " columns"]
    cutpoints: Float[Array, " cuts"]  # empty unless ordinal
    latent: Float[Array, " slots"]  # the probit's z; empty for a regression
    sweeps: Int[Array, ""]
    side: side_prior.SidePrior | None


def make_data(problem: Problem) -> Data:
    training, slotted = sweep.lay_out(problem)
    size, own = padded_features(len(problem.fields)), problem.own_rows
    numbers = filled(0, dtype="u4")
    if not isinstance(problem.task, Regression):
        numbers = slotted(np.arange(own.start, own.stop), "u4")
    noise_ids, is_noise_id = [], np.zeros((len(problem.noise_fields), size), np.float32)
    for column, field in enumerate(problem.noise_fields):
        ids = np.flatnonzero(problem.fields == field)
        entries, of_rows = problem.matrix[:, ids].tocoo(), np.full(len(own), size - 1)
        of_rows[entries.row], is_noise_id[column, ids] = ids[entries.col], 1
        noise_ids.append(slotted(of_rows, "i4"))
    return Data(
        training=training,
        field_size=filled(
            problem.n_fields, np.bincount(problem.fields, problem.counts > 0, problem.n_fields)
        ),
        row_numbers=numbers,
        noise_ids=tuple(noise_ids),
        is_noise_id=jax.device_put(is_noise_id),
        overrelaxation=filled((), RARE_OVERRELAXATION if _has_rare_label(problem) else OVERRELAXATION),
        side=side.lay_out(problem, size),
    )


def init(problem: Problem, data: Data) -> State:
    """The state before the first sweep, which scatters the factors unless there is a start."""
    model, params, factor_scale = problem.model, problem.first_params(), problem.first_factor_scale()
    scale = np.array([0.45] * model.linear + [factor_scale] * model.rank)
    shape, cutpoints = (problem.n_fields, len(scale)), filled(0)
    if isinstance(problem.task, Ordinal):
        params, cutpoints = params._replace(bias=filled(())), ordinal.cutpoints(params.bias)
    precision = filled((*shape, len(scale)), np.diag(scale**-2))
    return State(
        params=params,
        hierarchy=Hierarchy(filled(shape), precision, filled(shape, scale), filled((), factor_scale)),
        noise_precision=filled((), 1),
        noise_weights=filled(len(params.linear) if problem.noise_fields else 0, 1),
        noise_shape=filled(len(problem.noise_fields), 20),
        cutpoints=cutpoints,
        latent=place(problem.mesh, filled(data.row_numbers.shape), like=data.row_numbers),
        sweeps=filled((), FIXED_PRIOR_SWEEPS if problem.is_warm else problem.start is not None, "i4"),
        side=data.side and side_prior.init(data.side, scale / 2),
    )


@partial(jax.jit, static_argnums=(0, 1))
def step(model: FM, task: type[Task], key: PRNGKeyArray, state: State, data: Data) -> tuple[State, Figures]:
    """One sweep. Its `loss` is the mean deviance of the state that it was given."""
    training, (drawn, gammas) = data.training, _random_numbers(model, key, state, data)
    scattered = 0.45 * state.hierarchy.factor_scale * drawn["theta"][:, 0, int(model.linear) :]
    factors = jnp.where(state.sweeps == 0, scattered, state.params.factors)
    state = state._replace(params=state.params._replace(factors=factors))
    score, linear, cache = sweep.score_slots(state.params, training.packed, training.plan)

    if task is Regression:
        state, deviance = _draw_noise_precision(model, state, data, score, gammas[3])
    else:
        state, deviance = _draw_probit(model, task, state, data, score, drawn)
    target = training.y if task is Regression else state.latent
    if len(state.noise_shape):
        state = _draw_id_weights(state, data, target - state.params.bias - score, drawn)
    weight = training.weight * state.noise_precision * _id_weights(state, data)
    if model.bias and task is not Ordinal:
        bias = draw_bias(model, target - score, weight, drawn["bias"])
        state = state._replace(params=state.params._replace(bias=bias))
    target -= state.params.bias

    if model.rank and not data.side:  # What side information explains would not scale with the rest.
        scale, pairs = state.hierarchy.factor_scale, score - linear
        gain = hierarchy.draw_pair_gain(model, scale, pairs, target - score, weight, drawn["pair_gain"])
        gain = jnp.where(state.sweeps < START_SWEEPS, 1, gain)
        state, cache = _with_pairs_scaled(model, state, cache, linear, gain)
    state, centre = _draw_prior(model, state, data, gammas, drawn)
    state = _draw_features(model, data, jnp.stack([target, weight], axis=1), state, centre, cache, drawn)
    return state._replace(sweeps=state.sweeps + 1), {"loss": deviance / sum_rows(training.weight)}


def draw_bias(
    model: FM, target: Float[Array, " slots"], weight: Float[Array, " slots"], normal: Float[Array, ""]
) -> Float[Array, ""]:
    """bias ~ N(Σ weight · target / A, 1 / A), where A = Σ weight + 1 / prior.bias²."""
    precision = sum_rows(weight) + model.prior.bias**-2
    return (sum_rows(weight * target) + jnp.sqrt(precision) * normal) / precision


def as_draw(task: type[Task], state: State) -> Draw:
    prior = state.hierarchy
    hyper = {"field_mean": prior.mean, "field_precision": prior.precision, "field_scale": prior.scale}
    hyper["factor_scale"] = prior.factor_scale
    if task is not Binary:
        name = "noise_precision" if task is Regression else "cutpoints"
        hyper[name] = getattr(state, name)
    if state.noise_shape.size:
        hyper |= {"noise_weights": state.noise_weights, "noise_shape": state.noise_shape}
    if state.side:
        hyper |= {f"side_{name}": part for name, part in state.side._asdict().items()}
    return Draw(state.params, hyper)


def _random_numbers(
    model: FM, key: PRNGKeyArray, state: State, data: Data
) -> tuple[dict[str, Array], list[Array]]:
    """All of a sweep's normals, and its Gamma variates: the prior's three, the noise's, and any side's."""
    n_fields, k = state.hierarchy.mean.shape
    shapes = [
        *hierarchy.gamma_shapes(model, data.field_size),
        model.prior.noise_shape + sum_rows(data.training.weight) / 2,
        *(side_prior.gamma_shapes(model, data.side) if data.side else ()),
    ]
    drawn = variates.normals(
        key,
        data.row_numbers,
        bias=(),
        cuts=(max(len(state.cutpoints), 1) + 4,),
        gammas=(*variates.GAMMA_NOISE, sum(shape.size for shape in shapes)),
        precision=(n_fields, k, k),
        mean=(n_fields, 2, k),
        factor_scale=(2,),
        field_move=(n_fields, 2, 2 * k),
        noise_shape=(len(state.noise_shape), len(noise.SHAPE_STEPS), 3),
        noise_weights=(*variates.GAMMA_NOISE, len(state.noise_weights)),
        theta=(len(state.params.linear), 2, k),
        pair_gain=(len(hierarchy.GAIN_STEPS), 3),
        **(side_prior.noise_shapes(state.side) if state.side else {}),
    )
    return drawn, variates.gammas(shapes, drawn["gammas"])


def _draw_noise_precision(
    model: FM, state: State, data: Data, score: Float[Array, " slots"], gamma: Float[Array, ""]
) -> tuple[State, Float[Array, ""]]:
    """Also returns the deviance."""
    squares = data.training.weight * (data.training.y - state.params.bias - score) ** 2
    precision = noise.draw_noise_precision(model.prior, sum_rows(squares * _id_weights(state, data)), gamma)
    precision = jnp.where(state.sweeps < FIXED_PRIOR_SWEEPS, 1, precision)
    return state._replace(noise_precision=precision), sum_rows(squares)


def _draw_prior(
    model: FM, state: State, data: Data, gammas: list[Array], drawn: dict[str, Array]
) -> tuple[State, Float[Array, "features k"] | None]:
    """Any side information's weights, then the fields' hierarchy. Also returns what the former explain."""
    if_not_fixed = partial(jax.tree.map, partial(jnp.where, state.sweeps < FIXED_PRIOR_SWEEPS))
    own, centre = state.params, None
    if data.side and state.side:
        theta = side.as_table(own)[:, int(not model.linear) :]
        overrelaxation = jnp.where(state.sweeps < START_SWEEPS, 0, data.overrelaxation)
        fitted = side_prior.draw(
            model, data.side, state.side, state.hierarchy, theta, overrelaxation, gammas[4:], drawn
        )
        fitted = if_not_fixed(state.side, fitted)
        centre = side.explained(data.side.firsts, data.side.components, fitted.weights, len(theta))
        state, own = state._replace(side=fitted), side.shifted(own, -centre)
    moments = hierarchy.field_moments(model, data.training.plan, own, state.hierarchy.mean, data.field_size)
    learned = hierarchy.draw(model, state.hierarchy, moments, gammas[:3], drawn)
    return state._replace(hierarchy=if_not_fixed(state.hierarchy, learned)), centre


def _with_pairs_scaled(
    model: FM, state: State, cache: Cache | None, linear: Float[Array, " slots"], gain: Float[Array, ""]
) -> tuple[State, Cache | None]:
    ratio = jnp.sqrt(gain)
    params = state.params._replace(factors=ratio * state.params.factors)
    state = state._replace(
        params=params, hierarchy=hierarchy.with_factors_scaled(model, state.hierarchy, ratio)
    )
    if cache is not None:
        own, factors = cache.pools
        cache = cache._replace(pools=Pool(linear + gain * (own - linear), ratio * factors))
    return state, cache


def _draw_features(
    model: FM,
    data: Data,
    working: Working,
    state: State,
    centre: Float[Array, "features k"] | None,
    cache: Cache | None,
    drawn: dict[str, Array],
) -> State:
    """θ ~ N(A⁻¹ (Λ μ + Σ weight h rest), A⁻¹) with A = Λ + Σ weight h hᵀ, then each field's own move.

    With side information μ is μ + `centre`. Features without rows come last and are drawn afresh, as the
    draws of the prior left them out.
    """
    is_fixed, k = state.sweeps < FIXED_PRIOR_SWEEPS, state.hierarchy.mean.shape[1]
    plan, outer = data.training.plan, hierarchy.outer_scales(model, state.hierarchy.factor_scale)

    def visit(stage: Int[Array, ""], carry: tuple[FMParams, Cache | None, Hierarchy]) -> tuple:
        params, cache, prior = carry
        field, has_rows, is_whole_field = (sweep.pick(part, stage) for part in plan.stages)
        mean, precision = sweep.pick(prior.mean, field), sweep.pick(prior.precision, field)
        overrelaxation = jnp.where(has_rows & ~is_fixed, data.overrelaxation, 0)

        def mean_of(block: Block) -> Float[Array, "#block k"]:
            return mean if centre is None else mean + sweep.take(centre, block.features)

        def draw_block(block: Block, carry: tuple[FMParams, Cache | None, Evidence]) -> tuple:
            params, cache, whole = carry
            old = sweep.read(model, params, block.features)
            evidence = sweep.gather_evidence(model, plan, working, params, cache, block)
            theta = draw_gaussian(
                evidence.gram + precision,
                evidence.moment + apply(precision, mean_of(block)),
                old,
                jnp.where(state.sweeps == 0, 0, sweep.take(drawn["theta"], block.features)),
                overrelaxation,
                plan.rounding,
            )

            def with_block(whole: Evidence) -> Evidence:
                own = evidence
                if centre is not None:  # which the field's move holds fixed
                    own = own._replace(
                        moment=own.moment - apply(own.gram, sweep.take(centre, block.features))
                    )
                return jax.tree.map(jnp.add, whole, hierarchy.field_evidence(own, theta - mean_of(block)))

            whole = _if(is_whole_field, with_block, whole)
            return sweep.write(model, params, block, theta), sweep.remember(model, cache, block, old), whole

        nothing = Evidence(jnp.zeros((2 * k, 2 * k), "f4"), jnp.zeros(2 * k, "f4"))
        params, cache, whole = sweep.over_blocks(plan, params, stage, draw_block, (params, cache, nothing))

        def move_field(carry: tuple[FMParams, Hierarchy]) -> tuple[FMParams, Hierarchy]:
            noise, scale = sweep.pick(drawn["field_move"], field), sweep.pick(carry[1].scale, field)
            move = hierarchy.draw_field_move(outer, mean, scale, whole, noise, plan.rounding)
            shift, stretch = jnp.where(is_fixed, 0, move)

            def move_block(block: Block, params: FMParams) -> FMParams:
                theta = sweep.read(model, params, block.features)
                return sweep.write(model, params, block, theta + shift + stretch * (theta - mean_of(block)))

            params = sweep.over_blocks(plan, carry[0], stage, move_block, carry[0])
            return params, hierarchy.moved(carry[1], field, shift, stretch)

        params, prior = _if(is_whole_field, move_field, (params, prior))
        return params, sweep.refresh(plan, params, cache, stage), prior

    params, _, prior = lax.fori_loop(0, plan.n_stages, visit, (state.params, cache, state.hierarchy))
    return state._replace(params=params, hierarchy=prior)


def _if(condition: Bool[Array, ""], change: Callable[[Carry], Carry], carry: Carry) -> Carry:
    """As a loop of at most one turn, which unlike `lax.cond` never copies its arrays."""
    return lax.while_loop(lambda loop: loop[0], lambda loop: (~loop[0], change(loop[1])), (condition, carry))[
        1
    ]


def _draw_probit(
    model: FM,
    task: type[Task],
    state: State,
    data: Data,
    score: Float[Array, " slots"],
    drawn: dict[str, Array],
) -> tuple[State, Float[Array, ""]]:
    """Move the cut points with the latents' ranks held, then the latents. Also returns the deviance."""
    training, bias, is_ordinal = data.training, state.params.bias, task is Ordinal
    probit = latents.Probit(score, jnp.sqrt(_id_weights(state, data)), training.y, training.weight > 0)
    cuts, is_starting = state.cutpoints if is_ordinal else -bias[None], state.sweeps < START_SWEEPS
    move = latents.draw_cuts(
        probit, cuts, model.prior.bias, drawn["cuts"], is_starting, is_ordinal or model.bias
    )
    overrelaxation = jnp.where(state.sweeps <= FIXED_PRIOR_SWEEPS, 0, data.overrelaxation)
    latent = latents.draw_latents(probit, move, state.latent - bias, drawn["rows"], overrelaxation)
    if is_ordinal:
        state = state._replace(cutpoints=move.cuts, latent=latent)
    else:
        state = state._replace(params=state.params._replace(bias=-move.cuts[0]), latent=latent - move.cuts[0])
    return state, -2 * sum_rows(training.weight * move.before.log_mass)


def _draw_id_weights(
    state: State, data: Data, residual: Float[Array, " slots"], drawn: dict[str, Array]
) -> State:
    """For each `noise_by` column, its shape a and then each id's weight ~ Gamma(a + n / 2, a + S / 2)."""
    plan, weight, size = data.training.plan, data.training.weight, len(state.noise_weights)
    count = sweep.sum_by_feature(plan, weight, size)

    def visit(column: Int[Array, ""], state: State) -> State:
        is_id = data.is_noise_id[column]
        squares = weight * state.noise_precision * _id_weights(state, data) * residual**2
        squares = is_id * sweep.sum_by_feature(plan, squares, size) / state.noise_weights
        shape = noise.draw_noise_shape(
            state.noise_shape[column], is_id * count, squares, drawn["noise_shape"][column]
        )
        weights = variates.gamma(shape + count / 2, drawn["noise_weights"]) / (shape + squares / 2)
        weights = jnp.where(is_id > 0, weights, state.noise_weights)
        return state._replace(noise_weights=weights, noise_shape=state.noise_shape.at[column].set(shape))

    columns = jnp.where(state.sweeps < FIXED_PRIOR_SWEEPS, 0, len(state.noise_shape))
    return lax.fori_loop(0, columns, visit, state)


def _id_weights(state: State, data: Data) -> Float[Array, " #slots"]:
    weights = (sweep.take(state.noise_weights, ids) for ids in data.noise_ids)
    return reduce(jnp.multiply, weights, jnp.ones(1, "f4"))


def _repeat(
    sweep_once: Callable, sweeps: int, starting: int, key: PRNGKeyArray, state: State, data: Data
) -> tuple[State, Figures]:
    """One step. A chain's first step also takes the sweeps that start it."""
    for number in range(sweeps + max(starting - int(state.sweeps), 0)):
        state, figures = sweep_once(derive_key(key, number), state, data)
    return state, figures


def _has_rare_label(problem: Problem) -> bool:
    return isinstance(problem.task, Binary) and bool(problem.label_counts.min() < RARE_SHARE * problem.n_rows)


def _free_sweeps(problem: Problem) -> int:
    """How many sweeps take about two milliseconds in all. It is odd, to keep the gain of overrelaxation."""
    work = (problem.row_length * problem.n_rows + 50 * len(problem.fields)) * (problem.model.rank + 8)
    return 5 if work < 4e4 else 3 if work < 1e5 else 1


def _with_weights_as_copies(problem: Problem) -> Problem:
    """A probit row has one latent value, so it can only count a whole number of times."""
    weight = problem.weight
    if not problem.total((weight != 1).any()):
        return problem
    if (is_fraction := weight != np.round(weight)).any():
        raise ValueError(
            f"Gibbs takes only whole weights for {type(problem.task).__name__}, as copies of a row, not "
            f"{weight[is_fraction][0]:g}. Round the weights, or use the solver NUTS or SGD."
        )
    if weight.sum() > MOST_COPIES:
        raise MemoryError(
            f"The weights stand for {weight.sum():,.0f} rows, and Gibbs copies at most {MOST_COPIES:,}. "
            "Lower them, or use the solver NUTS or SGD."
        )
    rows = np.repeat(np.arange(len(weight)), weight.astype(np.int64))
    return replace(problem, matrix=problem.matrix[rows], y=problem.y[rows], weight=np.ones(len(rows)))
