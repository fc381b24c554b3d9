"""The L2 penalty of the point solvers, which minimise Σ weight · deviance + Σ penalty · θ².

Without `l2` it is learned as the fit goes, by a mean-field variational argument. If each weight has a
posterior variance, the expected deviance gains a term that is itself a penalty:

    penalty_j = dispersion / (the field's prior variance) + curvature · n_j · (the variance of j's partners)

where n_j = Σ weight · x². Both variances are estimated from the weights themselves, so no rows are held out.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxfm import processes
from jaxfm.data.packed import Packed, in_slots, round_up
from jaxfm.data.table import match_names
from jaxfm.models import FFMParams
from jaxfm.models.core import score_chunk
from jaxfm.models.fm import FMParams, look_up, take
from jaxfm.solvers.l2 import L2, ByField, is_penalty
from jaxfm.solvers.plan import padded_features
from jaxfm.solvers.problem import Problem, filled
from jaxfm.solvers.side import as_table
from jaxfm.solvers.variates import normal_at
from jaxfm.tasks import Ordinal, Pointwise, Ranking, Regression, Task

FIXED_STEPS = 2  # sweeps or epochs before the weights say anything about their penalty
_SAMPLE = 2**15
# A network can memorise rows through large embeddings, which the argument above knows nothing of.
_MOST_FOR_A_NETWORK = 0.075
Setting = ByField | L2 | None


class Penalty(NamedTuple):
    """Column 0 is for linear weights, and the rest for factors."""

    flat: Float[Array, "fields k"]
    per_row: Float[Array, "fields k"]
    prior_variance: Float[Array, "fields k"]
    least_variance: Float[Array, "fields k"]  # keeps an unused factor able to grow
    dispersion: Float[Array, ""]
    bias: Float[Array, ""] | None = None

    def of(self, fields: Int[Array, " n"], mass: Float[Array, " n"]) -> Float[Array, "n k"]:
        return self.flat[fields] + mass[:, None] * self.per_row[fields]

    def size(
        self,
        params: FMParams,
        fields: Int[Array, " n"],
        mass: Float[Array, " n"],
        centre: Float[Array, "n k"] | None,
        share: Float[Array, " n"] | float = 1.0,
    ) -> Float[Array, ""]:
        """These features' penalty. `share` is that of its flat part, which pulls toward `centre`."""
        size = jnp.zeros((), "f4")
        for weights, columns in ((params.linear[:, None], slice(1)), (params.factors, slice(1, None))):
            flat = take(self.flat[:, columns], fields) * jnp.reshape(share, (-1, 1))
            size += ((flat + take(self.per_row[:, columns], fields) * mass[:, None]) * weights**2).sum()
            if centre is not None:
                size += (flat * centre[:, columns] * (centre[:, columns] - 2 * weights)).sum()
        return size


class Usage(NamedTuple):
    """How the training rows use the features."""

    fields: Int[Array, " features"]
    mass: Float[Array, " features"]  # Σ weight · x²
    entries_per_row: Float[Array, " fields"]
    total_weight: Float[Array, ""]
    sample: tuple[Int[Array, " some"], Float[Array, " some"]] | None = None  # and how many each stands for


def check_l2(solver: object) -> None:
    l2 = solver.l2  # type: ignore[attr-defined]
    if not (l2 is None or isinstance(l2, L2) or is_penalty(l2)):
        raise ValueError(
            f"{type(solver).__name__}(l2=) must be a number from 0, one for each field, or None, not {l2!r}."
        )


def as_penalised(problem: Problem, l2: Setting) -> Problem:
    return replace(problem, mass_is_count=True) if isinstance(l2, L2) and l2.per_row else problem


def usage(problem: Problem) -> Usage:
    spare, total = (0, padded_features(len(problem.fields)) - len(problem.fields)), problem.total_weight
    entries = np.bincount(problem.fields, problem.counts, problem.n_fields)
    floats = (np.asarray(part, np.float32) for part in (np.pad(problem.mass, spare), entries / total, total))
    sample = _sample(problem) if len(problem.fields) > 2 * _SAMPLE else None
    return Usage(*jax.device_put((np.pad(problem.fields, spare).astype(np.int32), *floats, sample)))


def _sample(problem: Problem) -> tuple[Int[np.ndarray, " some"], Float[np.ndarray, " some"]]:
    """The penalty of a large table is learned from each field's commonest features and some of the rest."""
    fields, mass = problem.fields, problem.mass.astype(float)
    claim = sum(part / (np.bincount(fields, part)[fields] + 1e-30) for part in (mass, np.sign(mass)))
    chance = np.minimum(claim * (_SAMPLE - 1) / np.sum(claim), 1)
    chosen = np.flatnonzero(np.diff(np.floor(np.cumsum(chance) + 0.5), prepend=0))
    spare = (0, _SAMPLE - len(chosen))
    return np.pad(chosen, spare).astype(np.int32), np.pad(1 / chance[chosen], spare).astype(np.float32)


def first_penalty(
    problem: Problem,
    task: Task,
    usage: Usage,
    l2: Setting,
    lenience: tuple[float, float, float] = (1, 1, 1),
    centre: Float[Array, "features k"] | None = None,
) -> Penalty:
    """The automatic penalty starts weak: factors that are pressed to zero early seldom grow back.

    From a start it is learned first, on some of the rows, or the first steps would undo that start.
    `lenience` scales the first prior variances of the linear weights and the factors, and the latter's least.
    """

    def by_weight(linear: float, factor: float) -> Float[np.ndarray, "fields k"]:
        return np.tile(np.array([linear] + [factor] * problem.width, np.float32), (problem.n_fields, 1))

    usual = problem.first_factor_scale() ** 2
    variance = by_weight(0.2 * lenience[0], lenience[1] * max(0.25 / problem.pairs, usual))
    dispersion = np.float32(0.1 if isinstance(problem.task, Regression) else 1)
    if problem.model.has_network:
        variance[:, 1:], dispersion = variance[:, 1:].clip(max=_MOST_FOR_A_NETWORK), np.float32(1)
    least = by_weight(1e-5, 0.15 * lenience[2] * usual)
    if isinstance(l2, L2):
        return Penalty(
            *jax.device_put((*_tables(l2, problem), variance, least, dispersion, _bias(l2, problem)))
        )
    flat = (
        dispersion / variance if l2 is None else _read_l2(l2, problem.field_names)[:, None] * by_weight(1, 1)
    )
    first = Penalty(*jax.device_put((flat, 0 * variance, variance, least, dispersion)))
    if l2 is not None or not problem.is_warm or isinstance(task, Ranking):
        return first
    some = slice(None, None, len(problem.y) * problem.width // 2**18 + len(problem.y) // 2**14 + 1)
    packed, place = problem.pack(problem.matrix[some], round_up(len(problem.y[some]), steps=1))
    y, weight = (
        in_slots(part[some], packed, place)[: packed.rows.index.shape[1]]
        for part in (problem.y, problem.weight)
    )
    rows = jax.tree.map(lambda part: part[0], packed)
    settled = _settle(task, first, problem.first_params(), centre, usage, rows, y, weight)
    return jax.tree.map(lambda part: jax.device_put(processes.gather(problem.mesh, part)[0]), settled)


def first_count(problem: Problem) -> Int[Array, ""]:
    """The steps taken so far. A start needs no scattering, and a warm one no steps at a fixed penalty."""
    return filled((), FIXED_STEPS if problem.is_warm else problem.start is not None, "i4")


def scatter(key: PRNGKeyArray, first: Penalty, usage: Usage, params: FMParams) -> FMParams:
    """Small random factors for the features that have rows, as zero factors have no gradient.

    Counters whose high word is 0 are left for the key's other uses.
    """
    spread = jnp.sqrt(first.least_variance[0, 1:]) * (usage.mass > 0)[:, None]
    feature, factor = jnp.indices(params.factors.shape, "u4", sparse=True)
    return params._replace(factors=spread * normal_at(key, feature + 1, factor))


def derivatives(
    task: Pointwise, intercept: Float[Array, "..."], score: Float[Array, " rows"], y: Float[Array, " rows"]
) -> tuple[Float[Array, " rows"], Float[Array, " rows"], Float[Array, " rows"]]:
    """Each row's deviance, and the first two derivatives of half of it in the score."""
    ones = jnp.ones_like(score)

    def with_slope(score: Array) -> tuple[Array, Array]:
        return jax.jvp(lambda score: task.deviance(intercept, score, y), (score,), (ones,))

    (deviance, slope), (_, curvature) = jax.jvp(with_slope, (score,), (ones,))
    return deviance, slope / 2, jnp.clip(curvature / 2, 0, 1)


def information(
    old: Penalty, params: FMParams, usage: Usage, curvature: Float[Array, ""], stands_for: Array | float = 1.0
) -> tuple[Float[Array, "features k"], Float[Array, "fields k"]]:
    """How firmly the rows hold each weight, and the mean square of each field's partners."""
    mass = usage.mass[:, None]
    signal = _partners(
        params, usage, _by_fields(usage, stands_for * mass * as_table(params) ** 2) / usage.total_weight, 1.0
    )
    return mass * (curvature * signal + old.per_row)[usage.fields], signal


def learn(
    old: Penalty,
    params: Any,
    centre: Float[Array, "features k"] | None,
    usage: Usage,
    curvature: Float[Array, ""],
    deviance: Float[Array, ""] | None,
) -> Penalty:
    """One update of the automatic penalty.

    Args:
        old: the penalty under which `params` were found.
        params: the weights.
        centre: what side information suggests for them.
        usage: how the rows use them.
        curvature: the mean second derivative of half the deviance in the score.
        deviance: the mean squared error of a regression; None where the dispersion is 1.
    """
    if usage.sample:
        features, stands_for = usage.sample
        linear, factors, fields, mass, centre = jax.tree.map(
            lambda table: take(table, features), (*params[1:3], *usage[:2], centre)
        )
        params = params._replace(linear=linear, factors=factors)
        usage = usage._replace(fields=fields, mass=mass)
    else:
        stands_for = jnp.ones(1, "f4")

    def by_field(values: Float[Array, "features k"]) -> Float[Array, "fields k"]:
        return _by_fields(usage, stands_for[:, None] * values)

    known, signal = information(old, params, usage, curvature, stands_for[:, None])
    own = as_table(params) if centre is None else (as_table(params) - centre) * (usage.mass > 0)[:, None]
    variance = old.dispersion / (old.flat[usage.fields] + known)
    doubt = by_field(usage.mass[:, None] * variance) / usage.total_weight
    partner_doubt = _partners(params, usage, doubt, 0.0)
    # MacKay's (1992) rule: the squares are shared among the weights that the rows determine.
    determined = by_field(variance * known / old.dispersion)
    prior_variance = (by_field(own**2) + 1e-6 * old.prior_variance) / (determined + 1e-6)
    # Everything moves by limited steps, since the weights have yet to answer the change.
    prior_variance = jnp.clip(prior_variance, old.prior_variance / 2, old.prior_variance * 2)
    prior_variance = jnp.clip(prior_variance, old.least_variance, 10)
    if not isinstance(params, FMParams) and params.model().has_network:
        prior_variance = prior_variance.at[:, 1:].min(
            jnp.minimum(25 * old.least_variance[:, 1:], _MOST_FOR_A_NETWORK)
        )
    dispersion = old.dispersion
    if deviance is not None:
        dispersion = deviance + (doubt * (signal + partner_doubt / 2)).sum()
        dispersion = jnp.clip(dispersion, 1e-6, 1.5 * old.dispersion)
    per_row = (old.per_row + curvature * partner_doubt) / 2
    return Penalty(dispersion / prior_variance, per_row, prior_variance, old.least_variance, dispersion)


def _by_fields(usage: Usage, values: Float[Array, "features k"]) -> Float[Array, "fields k"]:
    return jax.ops.segment_sum(values, usage.fields, len(usage.entries_per_row))


def _partners(
    params: FMParams, usage: Usage, per_row: Float[Array, "fields k"], linear: float
) -> Float[Array, "fields k"]:
    """From each field's share of a sum over a row, the share of all entries but one of that field."""
    own = per_row / jnp.maximum(usage.entries_per_row, 1)[:, None]
    others = per_row.sum(0) - own
    if isinstance(params, FFMParams):  # where a vector for field g meets g's vectors for this field alone
        shape = len(own), len(own), -1
        itself = np.eye(len(own), dtype="f4")[..., None] * own[:, 1:].reshape(shape)
        crossed = per_row[:, 1:].reshape(shape).swapaxes(0, 1) - itself
        others = others.at[:, 1:].set(crossed.reshape(len(own), -1))
    return jnp.maximum(others, 0).at[:, 0].set(linear)


@partial(jax.jit, static_argnums=0)
def _settle(
    task: Pointwise,
    penalty: Penalty,
    params: FMParams,
    centre: Array | None,
    usage: Usage,
    rows: Packed,
    y: Array,
    weight: Array,
) -> Penalty:
    score = score_chunk(params, partial(look_up, params), rows)
    loss, _, curvature = (weight @ part / weight.sum() for part in derivatives(task, params.bias, score, y))
    deviance = loss if isinstance(task, Regression) else None
    return jax.lax.fori_loop(
        0, 12, lambda _, old: learn(old, params, centre, usage, curvature, deviance), penalty
    )


def _tables(l2: L2, problem: Problem) -> tuple[Float[np.ndarray, "fields k"], Float[np.ndarray, "fields k"]]:
    """The flat penalty, and the one for each row."""
    if isinstance(problem.task, Ranking):
        raise ValueError("A ranking takes plain numbers for l2, not L2().")
    linear, factors = (_read_l2(part, problem.field_names) for part in (l2.linear, l2.factors))
    table = np.column_stack([linear] + [factors] * problem.width)
    return (0 * table, table) if l2.per_row else (table, 0 * table)


def _bias(l2: L2, problem: Problem) -> np.float32 | None:
    if l2.bias and isinstance(problem.task, Ordinal):
        raise ValueError("Ordinal has cut points in place of a bias, so L2(bias=) must be 0.")
    return np.float32(l2.bias * (problem.total_weight if l2.per_row else 1)) if l2.bias else None


def _read_l2(l2: ByField, every: tuple[str, ...]) -> Float[np.ndarray, " fields"]:
    names = tuple(dict.fromkeys(every))
    if isinstance(l2, Mapping):
        named = dict(zip(match_names(l2, names, "which l2 names"), l2.values(), strict=True))
        l2 = [named[name] for name in names if name in named]
    values = np.array(l2, np.float32)
    if values.shape not in ((), (len(names),)):
        raise ValueError(f"l2 must be one number, or one for each of the {len(names)} fields {names}.")
    return np.broadcast_to(values, len(names))[[names.index(name) for name in every]]
