"""The Bayesian FM as a NumPyro model: the distribution that the Gibbs sampler draws from."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jaxtyping import Array, ArrayLike, Float, Int

from jaxfm.data.packed import Packed
from jaxfm.data.rows import Rows
from jaxfm.data.side import Side
from jaxfm.models import FFM, FFMParams
from jaxfm.models.core import pool_chunk
from jaxfm.models.fields import Fields as ModelFields
from jaxfm.models.fm import FM, FMParams, Pool, look_up, total
from jaxfm.solvers.gaussian import matmul
from jaxfm.solvers.hierarchy import outer_scales
from jaxfm.solvers.noise import LOG_SHAPE_RANGE
from jaxfm.solvers.problem import Draw
from jaxfm.solvers.side import as_table, explained, group_numbers
from jaxfm.tasks import Binary, Ordinal, Ranking, Regression, Task, normal
from jaxfm.tasks.ordinal import bounds

Fields = Int[ArrayLike, " features"] | None


def prior(model: FM | FFM, n_features: int, fields: Fields = None, side: tuple[Side, ...] = ()) -> Any:
    """Sample an FM's parameters inside a NumPyro model. docs/bayes.md lists the sites.

    Each field's weights are θ ~ N(μ, Σ), with μ and Σ learned. The sampled sites are non-centred, and the
    result is recorded as the deterministic sites "linear" and "factors".

    Args:
        model: an `FM` or `FFM`, whose `prior` suits a target of about unit scale.
        n_features: the number of features.
        fields: the field of each feature, numbered from 0; one field if None. It must not be traced.
        side: `encoder.side`, which shifts the mean of each id by its attributes and history.
    """
    fields = checked_fields(n_features, fields)
    check_side(side, fields)
    if isinstance(model, FFM):
        own = _recorded_fields(fields, n_features)
        return model.around(
            None, prior(FM(model.width(own.count), prior=model.prior), n_features, fields, side), own
        )
    if not isinstance(model, FM):
        raise TypeError(f"There is a prior for FM and FFM, and none for {model!r}.")
    n_fields, k, settings = int(fields.max()) + 1, model.linear + model.rank, model.prior
    factor_scale = numpyro.sample("factor_scale", dist.HalfNormal(settings.factors))
    outer = outer_scales(model, factor_scale)
    mean = numpyro.deterministic("field_mean", outer * _standard("field_mean_raw", n_fields, k))
    theta = mean[fields] + _deviations(model, "", "field_", outer, fields)
    if side:
        outer = jnp.full(k, settings.side)
        weights = numpyro.deterministic(
            "side_weights", _deviations(model, "side_", "side_", outer, group_numbers(side))
        )
        theta += _explained(side, weights, n_features)

    bias = numpyro.sample("bias", dist.Normal(0, settings.bias)) if model.bias else _zero_bias()
    linear = numpyro.deterministic("linear", theta[:, 0] if model.linear else jnp.zeros(n_features))
    return FMParams(bias, linear, numpyro.deterministic("factors", theta[:, int(model.linear) :]))


def _recorded_fields(numbers: Int[np.ndarray, " features"], n_features: int) -> ModelFields:
    """Without this site, an FFM's samples would pass for those of a wide FM."""
    fields = ModelFields(numbers, n_features)
    numpyro.deterministic("model_fields", jnp.asarray(fields.numbers))
    return fields


def _deviations(
    model: FM, prefix: str, summary: str, outer: Float[Array, " k"], groups: Int[np.ndarray, " members"]
) -> Float[Array, "members k"]:
    """Vectors from N(0, Σ), with a Σ for each group. The sites' names begin with `prefix` or `summary`."""
    n_groups, k, degrees = int(groups.max()) + 1, len(outer), model.prior.degrees
    # The sign of a scale is immaterial, and leaving it free removes the funnel at zero.
    scale = outer * _standard(f"{summary}scale_raw", n_groups, k)
    numpyro.deterministic(f"{summary}scale", abs(scale))

    # Bartlett's decomposition: root rootᵀ ~ Wishart(ν + k − 1, I / ν).
    chi_squared = dist.Chi2(degrees + k - 1 - jnp.arange(k)).expand((n_groups, k)).to_event(2)
    root = jnp.eye(k) * jnp.sqrt(numpyro.sample(f"{prefix}wishart_diagonal", chi_squared))[..., None]
    if k > 1:
        lower = _standard(f"{prefix}wishart_lower", n_groups, k * (k - 1) // 2)
        root = root.at[:, *np.tril_indices(k, -1)].set(lower)
    root = root / degrees**0.5
    numpyro.deterministic(f"{summary}precision", matmul(root, root.mT) / (scale[:, :, None] * scale[:, None]))
    identity = jnp.broadcast_to(jnp.eye(k), root.shape)
    inverse = jax.lax.linalg.triangular_solve(root, identity, left_side=True, lower=True)
    return scale[groups] * _times_own(_standard(f"{prefix}weights_raw", len(groups), k), inverse, groups)


def _raw_sites(
    model: FM,
    prefix: str,
    summary: str,
    outer: Float[Array, " k"],
    groups: Int[np.ndarray, " members"],
    deviations: Float[Array, "members k"],
    hyper: dict[str, Array],
) -> dict[str, Array]:
    """The inverse of `_deviations`."""
    scale, degrees = hyper[f"{summary}scale"], model.prior.degrees
    root = jnp.linalg.cholesky(hyper[f"{summary}precision"] * scale[:, :, None] * scale[:, None])
    sites = {
        f"{summary}scale_raw": scale / outer,
        f"{prefix}weights_raw": _times_own(deviations / scale[groups], root, groups),
        f"{prefix}wishart_diagonal": degrees * jnp.diagonal(root, axis1=1, axis2=2) ** 2,
    }
    if len(outer) > 1:
        sites[f"{prefix}wishart_lower"] = degrees**0.5 * root[:, *jnp.tril_indices(len(outer), -1)]
    return sites


def _explained(
    side: tuple[Side, ...], weights: Float[Array, "components k"], n_features: int
) -> Float[Array, "features k"]:
    return explained([each.first for each in side], [each.components for each in side], weights, n_features)


def model(
    rows: Rows | Packed | Float[ArrayLike, "rows features"],
    y: Float[ArrayLike, " rows"] | None = None,
    *,
    model: FM | FFM,
    task: Task,
    n_features: int,
    fields: Fields = None,
    side: tuple[Side, ...] = (),
    weights: Float[ArrayLike, " rows"] | None = None,
    model_fields: Fields = None,
) -> None:
    """`prior` and the task's likelihood, observed at the site "y".

    Args:
        rows: `Rows`, or a dense matrix.
        y: a standardised target, 0 and 1 for `Binary`, or positions among the labels for `Ordinal`.
        model: an `FM` or `FFM`.
        task: `Binary` is probit unless it says otherwise, `Ordinal` needs its `labels`, and `noise_by`
            names fields by number.
        n_features: the number of features.
        fields: the field of each feature.
        side: `encoder.side`.
        weights: how many times each row counts.
        model_fields: the fields of an `FFM`, if they are not `fields`, which group the prior.
    """
    packed, finer = _as_packed(rows, n_features), None
    if isinstance(model, FFM):
        finer = _recorded_fields(
            checked_fields(n_features, fields if model_fields is None else model_fields), n_features
        )
        packed = packed._replace(field=jnp.asarray(finer.numbers).at[packed.rows.index].get(mode="clip"))
    elif not isinstance(model, FM):
        raise TypeError(f"There is a prior for FM and FFM, and none for {model!r}.")
    check_likelihood(task)
    # The cut points take the place of the bias.
    has_bias = model.bias and not isinstance(task, Ordinal)
    params = prior(
        FM(model.width(finer.count if finer else 1), has_bias, model.linear, model.prior),
        n_features,
        fields,
        side,
    )
    params = FFMParams._make((*params, finer)) if finer else params
    score = params.bias + (params.total if finer else total)(_pool(params, packed))
    precision = jnp.ones_like(score)
    if task.noise_by:
        log_weights = jnp.log(_noise_weights(task, checked_fields(n_features, fields)))
        precision = jnp.exp(_pool(FMParams(params.bias, log_weights, jnp.zeros((n_features, 0))), packed).own)

    if isinstance(task, Regression):
        gamma = dist.Gamma(model.prior.noise_shape, model.prior.noise_rate)
        likelihood = dist.Normal(score, (numpyro.sample("noise_precision", gamma) * precision) ** -0.5)
    elif isinstance(task, Binary):
        is_logit = task.link == "logit"
        likelihood = dist.BernoulliLogits(
            score if is_logit else normal.log_cdf(score) - normal.log_cdf(-score)
        )
    else:
        n_labels = len(task.fixed_target().levels)
        low, high = bounds(_cutpoints(n_labels - 1, model.prior.bias), jnp.arange(n_labels))
        ends = ((end - score[:, None]) * jnp.sqrt(precision)[:, None] for end in (low, high))
        likelihood = dist.CategoricalLogits(normal.log_mass(*ends))
    if y is not None:
        y = checked_target(y, task, score.shape)
    # NumPyro refuses a scale of 0.
    counts = 1.0 if weights is None else jnp.where(jnp.asarray(weights) == 0, 1e-30, jnp.asarray(weights))
    with numpyro.plate("rows", len(score)), numpyro.handlers.scale(scale=counts):
        numpyro.sample("y", likelihood, obs=y)


def all_sites(
    model: FM, task: Task, fields: Int[np.ndarray, " features"], draw: Draw, side: tuple[Side, ...] = ()
) -> dict[str, Array]:
    """The value of every latent site of `model` at a Gibbs draw, which NumPyro's tools need."""
    params, hyper = draw
    mean, outer = hyper["field_mean"], outer_scales(model, hyper["factor_scale"])
    own = as_table(params)[:, int(not model.linear) :] - mean[fields]
    sites = {**params._asdict(), **hyper, "field_mean_raw": mean / outer}
    if side:
        weights, side_outer = hyper["side_weights"], jnp.full_like(outer, model.prior.side)
        own -= _explained(side, weights, len(fields))
        sites |= _raw_sites(model, "side_", "side_", side_outer, group_numbers(side), weights, hyper)
    sites |= _raw_sites(model, "", "field_", outer, fields, own, hyper)
    if task.noise_by:
        (ids, column), shape = _noise_ids(task, fields), hyper["noise_shape"]
        sites["log_noise_shape"] = jnp.log(shape)
        sites["noise_weights_raw"] = jnp.log(hyper["noise_weights"][ids]) * shape[column] ** 0.5
    return sites


def _times_own(
    vectors: Float[Array, "features k"],
    matrices: Float[Array, "fields k k"],
    fields: Int[np.ndarray, " features"],
) -> Float[Array, "features k"]:
    """Each feature's vector times its field's matrix, without a copy of the matrix for every feature."""
    order = np.argsort(fields, kind="stable")
    groups = jnp.split(vectors[order], np.cumsum(np.bincount(fields))[:-1])
    return jnp.concatenate([matmul(*pair) for pair in zip(groups, matrices, strict=True)])[np.argsort(order)]


def _standard(name: str, *shape: int) -> Float[Array, "..."]:
    return numpyro.sample(name, dist.Normal().expand(shape).to_event(len(shape)))


def _zero_bias() -> Float[Array, ""]:
    return numpyro.deterministic("bias", jnp.zeros(()))


class _SortedNormals(dist.Distribution):
    """Independent normals in rising order."""

    support = dist.constraints.ordered_vector
    pytree_data_fields = ("normals",)

    def __init__(self, size: int, scale: float) -> None:
        self.normals = dist.Normal(0, scale).expand((size,)).to_event(1)
        super().__init__(event_shape=(size,))

    def sample(self, key: Array | None, sample_shape: tuple[int, ...] = ()) -> Float[Array, "*draws size"]:
        return jnp.sort(self.normals.sample(key, sample_shape))

    def log_prob(self, value: ArrayLike, intermediates: list | None = None) -> Float[Array, "*draws"]:
        return self.normals.log_prob(value) + np.log(np.arange(1, self.event_shape[0] + 1)).sum()


def _cutpoints(size: int, scale: float) -> Float[Array, " cuts"]:
    return numpyro.sample("cutpoints", _SortedNormals(size, scale))


def _noise_weights(task: Task, fields: Int[np.ndarray, " features"]) -> Float[Array, " features"]:
    columns, (ids, column) = noise_field_numbers(task, fields), _noise_ids(task, fields)
    log_shape = numpyro.sample(
        "log_noise_shape", dist.Uniform(*LOG_SHAPE_RANGE).expand((len(columns),)).to_event(1)
    )
    shape = numpyro.deterministic("noise_shape", jnp.exp(log_shape))
    # log weight · √a is nearly standard normal whatever a is, which spares NUTS a funnel.
    standardise = [
        dist.transforms.ExpTransform().inv,
        dist.transforms.AffineTransform(0, shape[column] ** 0.5),
    ]
    standardised = dist.TransformedDistribution(dist.Gamma(shape[column], shape[column]), standardise)
    weights = jnp.exp(numpyro.sample("noise_weights_raw", standardised.to_event(1)) / shape[column] ** 0.5)
    return numpyro.deterministic("noise_weights", jnp.ones(len(fields)).at[ids].set(weights))


def _noise_ids(task: Task, fields: Int[np.ndarray, " features"]) -> tuple[np.ndarray, ...]:
    """The features that have a noise weight, and the position of each one's column in `noise_by`."""
    return np.nonzero(fields[:, None] == np.array(noise_field_numbers(task, fields)))


def noise_field_numbers(task: Task, fields: Int[np.ndarray, " features"]) -> tuple[int, ...]:
    numbers = np.array(task.noise_by)
    if len(numbers) and (numbers.dtype.kind != "i" or not np.isin(numbers, fields).all()):
        raise ValueError(
            f"Here noise_by takes field numbers from 0 to {fields.max()}, not {task.noise_by!r}. "
            "encoder.field_names.index(column) gives a column's."
        )
    return tuple(numbers.tolist())


def checked_fields(n_features: int, fields: Fields) -> Int[np.ndarray, " features"]:
    if isinstance(fields, jax.core.Tracer) or isinstance(n_features, jax.core.Tracer):
        raise TypeError(
            "n_features and fields set the shapes of the sites: bind them with functools.partial."
        )
    numbers = np.zeros(n_features, int) if fields is None else np.asarray(fields)
    if numbers.shape != (n_features,) or numbers.dtype.kind not in "iu" or numbers.min() < 0:
        raise ValueError(f"fields must hold a field number from 0 for each of the {n_features} features.")
    return numbers


def check_side(side: tuple[Side, ...], fields: Int[np.ndarray, " features"]) -> None:
    if not isinstance(side, tuple) or not all(isinstance(each, Side) for each in side):
        raise TypeError("side must be the `side` of an encoder, which jaxfm.encoder makes from Id(side=).")
    for first, components, _ in side:
        if not (0 <= first <= len(fields) - len(components)) or np.ptp(
            fields[first : first + len(components)]
        ):
            raise ValueError("side does not go with these fields: take both from one encoder.")


def check_likelihood(task: Task) -> None:
    if isinstance(task, Ranking):
        raise ValueError(
            "Ranking has no likelihood to sample: use Binary() on labelled rows, or write your own on "
            "jaxfm.bayes.prior."
        )


def checked_target(y: ArrayLike, task: Task, shape: tuple[int, ...]) -> Array:
    if np.shape(y) != shape:
        raise ValueError(f"y must have shape {shape}, one value for each row, not {np.shape(y)}.")
    if isinstance(task, Regression):
        return jnp.asarray(y, float)
    n_labels = 2 if isinstance(task, Binary) else len(task.fixed_target().levels)
    if not isinstance(y, jax.core.Tracer) and not np.isin(y, np.arange(n_labels)).all():
        raise ValueError(f"y must hold each label's position, from 0 to {n_labels - 1}.")
    return jnp.asarray(y).astype(int)


def _as_packed(rows: Rows | Packed | ArrayLike, n_features: int) -> Packed:
    if isinstance(rows, Packed):
        return rows
    if not isinstance(rows, Rows):
        value = jnp.asarray(rows, float)
        if value.shape[1:] != (n_features,):
            raise ValueError(
                f"rows must be Rows or a matrix with {n_features} columns, not of shape {value.shape}."
            )
        rows = Rows(jnp.broadcast_to(jnp.arange(n_features), value.shape), value)
    return Packed(jax.tree.map(lambda part: jnp.asarray(part)[None], rows), None)


def _pool(params: Any, packed: Packed) -> Pool:
    pooled = jax.vmap(partial(pool_chunk, params, partial(look_up, params, mode="fill")))(packed)
    return jax.tree.map(lambda part: jax.lax.collapse(part, 0, 2), pooled)
