"""The result of a fit."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float
from scipy.sparse import csr_array

from jaxfm.data.columns import Id
from jaxfm.data.encoder import Encoder, identity
from jaxfm.data.table import listing, match_names
from jaxfm.models.fm import FM, FMParams
from jaxfm.solvers import Solver
from jaxfm.solvers.problem import Draw, draw_from_sites
from jaxfm.tasks import Binary, Ordinal, Regression, Task
from jaxfm.tasks.target import Target


class Newcomer(NamedTuple):
    """The distribution of (linear weight, factors) for an unseen feature of each field."""

    mean: Float[Array, "draws fields 1+rank"]
    covariance: Float[Array, "draws fields 1+rank 1+rank"] | None  # None for a point estimate
    noise_factor: Float[Array, "draws fields"] | None  # the mean of 1 / its noise weight


@dataclass(frozen=True, eq=False, repr=False)
class Fitted:
    """A posterior, or a point estimate as a posterior with one draw. Print it for a summary.

    Attributes:
        params: the draws, chain after chain, in standardised units.
        hyper: each draw's hyperparameters, under the names of the NumPyro model's sites.
        units: how standardised units map to the target's.
        solver: None if the parameters came from `from_params`.
        target: the name of the target column, if `y` was a name.
        trace: an array for each figure, with an item for each sweep or epoch.
        one_hot: the fields that give a row at most one feature, of value 1.
        probes: each draw's score on some training rows, for `diagnose`. The rows are not kept.
        state: the solver's last state. It is not saved.
    """

    model: FM
    task: Task
    encoder: Encoder
    params: FMParams
    hyper: Mapping[str, Float[Array, "draws ..."]]
    units: Target
    is_posterior: bool
    solver: Solver | None = None
    target: Hashable | None = None
    n_rows: int | None = None
    trace: Mapping[str, np.ndarray] = field(default_factory=dict)
    one_hot: tuple[int, ...] = ()
    probes: Float[np.ndarray, "draws probes"] | None = None
    state: Any = None

    @property
    def labels(self) -> tuple[Any, ...] | None:
        """A classification's labels in order. For `Binary` the second is the positive one."""
        return self.units.labels

    @property
    def n_draws(self) -> int:
        return len(self.params.bias)

    @property
    def chains(self) -> int:
        return getattr(self.solver, "chains", 1)

    @cached_property
    def newcomer(self) -> Newcomer:
        hyper, missing = self.hyper, int(not self.model.linear)
        if "field_mean" in hyper:
            mean = np.pad(hyper["field_mean"], [(0, 0), (0, 0), (missing, 0)])
            covariance = np.linalg.inv(np.asarray(hyper["field_precision"], np.float64))
            covariance = np.pad(covariance, [(0, 0), (0, 0), (missing, 0), (missing, 0)])
        else:
            mean, covariance = _field_statistics(self.params, self.encoder, self.is_posterior)
        factor = None
        if "noise_shape" in hyper:
            factor, shape = np.ones(mean.shape[:2]), np.asarray(hyper["noise_shape"])
            factor[:, noise_fields(self.task, self.encoder)] = shape / (shape - 1)
        return jax.device_put(
            jax.tree.map(lambda part: part.astype("f4"), Newcomer(mean, covariance, factor))
        )

    def __repr__(self) -> str:
        source = (
            "given parameters" if self.solver is None else f"{self.solver.describe()} on {self.n_rows:,} rows"
        )
        lines = [f"{type(self.task).__name__} FM of rank {self.model.rank}, from {source}"]
        lines += [f"  {line}" for line in self.encoder.describe()]
        if isinstance(self.task, Binary) and self.labels:
            lines.append(
                f"predicts the probability of {self.labels[1]!r} against {self.labels[0]!r} ({self.task.link})"
            )
        elif self.labels:
            lines.append(f"labels: {listing(self.labels, most=12)}")
        elif self.units.levels:
            lines.append("predictions are clipped to [{:g}, {:g}]".format(*self.units.levels))
        if self.is_posterior:
            made = getattr(self.solver, "draws", self.n_draws) * self.chains
            thinned = f", thinned from {made:,} to fit in max_bytes" if self.n_draws < made else ""
            lines.append(f"draws: {self.n_draws:,}{thinned}")
        if "noise_precision" in self.hyper:
            noise = self.units.scale * np.mean(np.asarray(self.hyper["noise_precision"]) ** -0.5)
            lines.append(f"noise standard deviation: {noise:.4g}")
        return "\n".join(lines + self._losses())

    def _losses(self) -> list[str]:
        name, power = ("RMSE", 0.5) if isinstance(self.task, Regression) else ("log loss", 1)
        lines = []
        if "loss" in self.trace:
            lines.append(
                f"training {name}{' of one draw' * self.is_posterior}: {self.trace['loss'][-1] ** power:.4g}"
            )
        if "validation_loss" in self.trace:
            losses = self.trace["validation_loss"]
            at = int(losses.argmin()) if hasattr(self.solver, "patience") else len(losses) - 1
            lines.append(f"validation {name}: {losses[at] ** power:.4g}, at step {self.trace['step'][at]}")
        return lines


def from_params(
    params: FMParams | Mapping[str, Any], encoder: Encoder | None = None, task: Task | None = None
) -> Fitted:
    """Wrap your own parameters, so that `predict`, `evaluate` and `save` work on them.

    Args:
        params: one `FMParams`, a posterior with a leading axis of draws, or NumPyro's samples of a model
            built on `jaxfm.bayes.prior`. Scores are taken to be in the target's own units.
        encoder: the one that made your rows; by default, matrix columns are the features as they are.
        task: `Regression()` by default. Unless `Binary` names its link, it is logit for one set of
            parameters, as under SGD, and probit for a posterior, as in `jaxfm.bayes.model`.
    """
    if not isinstance(params, FMParams | Mapping):
        raise TypeError(
            f"params must be FMParams or a dict of NumPyro's samples, not {type(params).__name__}."
        )
    draw = draw_from_sites(params) if isinstance(params, Mapping) else Draw(params, {})
    draw = jax.tree.map(lambda part: np.array(part, np.float32), draw)
    if draw.params.bias.ndim == 0:
        draw = jax.tree.map(lambda part: part[None], draw)
    bias, linear, factors = draw.params
    if factors.ndim != 3 or factors.shape[:2] != linear.shape or linear.shape[:1] != bias.shape:
        shapes = ", ".join(str(np.shape(part)) for part in draw.params)
        raise ValueError(f"params must have shapes [draws], [draws, n] and [draws, n, rank], not {shapes}.")
    if not all(np.isfinite(part).all() for part in draw.params):
        raise ValueError("params holds NaN or infinite values.")
    n_features, rank, is_posterior = *factors.shape[1:], len(bias) > 1
    encoder, task = encoder or identity(n_features), task or Regression()
    if encoder.n_features != n_features:
        raise ValueError(f"params has {n_features:,} features, but the encoder has {encoder.n_features:,}.")
    if isinstance(task, Binary) and task.link is None:
        task = replace(task, link="probit" if is_posterior else "logit")
    if isinstance(task, Ordinal) and "cutpoints" not in draw.hyper:
        raise ValueError(
            'Ordinal needs cut points: pass a dict of "bias", "linear", "factors" and "cutpoints".'
        )
    if ("noise_shape" in draw.hyper) != bool(task.noise_by):
        raise ValueError("The task's noise_by must be the one that the samples were drawn with.")
    hyper, has_linear = draw.hyper, True
    if "field_mean" in hyper and hyper["field_mean"].shape[1] == encoder.n_fields:
        has_linear = hyper["field_mean"].shape[2] > rank
    else:
        hyper = {name: part for name, part in hyper.items() if not name.startswith("field_")}
    return Fitted(
        FM(rank, linear=has_linear),
        task,
        encoder,
        *jax.device_put((draw.params, hyper)),
        task.fixed_target(),
        is_posterior,
        one_hot=id_fields(encoder),
    )


def id_fields(encoder: Encoder) -> tuple[int, ...]:
    names = {str(name) for name, kind in encoder.kinds.items() if isinstance(kind, Id)}
    return tuple(number for number, name in enumerate(encoder.field_names) if name in names)


def noise_fields(task: Task, encoder: Encoder) -> list[int]:
    """The number of each `noise_by` column's field. A whole number that names no column is that number."""
    names = [
        encoder.field_names[name]
        if isinstance(name, int) and str(name) not in encoder.field_names and 0 <= name < encoder.n_fields
        else name
        for name in np.array(task.noise_by, object)
    ]
    return [
        encoder.field_names.index(name)
        for name in match_names(names, encoder.field_names, "which noise_by names")
    ]


def _field_statistics(
    params: FMParams, encoder: Encoder, with_covariance: bool
) -> tuple[Float[np.ndarray, "draws fields k"], Float[np.ndarray, "draws fields k k"] | None]:
    """The mean and covariance of each field's seen features, in each draw."""
    seen = np.flatnonzero(encoder.seen)
    fields = encoder.fields[seen]
    share = 1 / np.bincount(fields)[fields]
    average = csr_array((share.astype("f4"), (fields, seen)), (encoder.n_fields, encoder.n_features))
    means, covariances = [], []
    for linear, factors in zip(np.asarray(params.linear), np.asarray(params.factors), strict=True):
        theta = np.column_stack([linear, factors])
        means.append(average @ theta)
        if with_covariance:
            d = theta - means[-1][encoder.fields]
            covariances.append(np.stack([average @ (d * column[:, None]) for column in d.T], axis=1))
    return np.stack(means), np.stack(covariances) if with_covariance else None
