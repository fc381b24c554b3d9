"""The result of a fit."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any, TypeVar

import jax
import numpy as np
from jaxtyping import Array, Float, Int
from scipy.sparse import csr_array

from jaxfm.data.columns import Id, column_tuple
from jaxfm.data.encoder import Encoder, identity
from jaxfm.data.lookup import Lookups
from jaxfm.data.table import listing
from jaxfm.models.fm import FM, FMParams
from jaxfm.solvers import Solver
from jaxfm.solvers.problem import Draw, draw_from_sites
from jaxfm.tasks import Binary, Ordinal, Ranking, Regression, Task, plain
from jaxfm.tasks.target import Target
from jaxfm.workflow.catalogue import Catalogue, whole_catalogue
from jaxfm.workflow.loop import Ending, patience_of
from jaxfm.workflow.newcomer import Expectations, Newcomer
from jaxfm.workflow.overlay import Overlay, Weights, stacked, tables

Kept = TypeVar("Kept")


@dataclass(frozen=True, eq=False, repr=False)
class Fitted:
    """A posterior, or a point estimate as a posterior with one draw. Print it for a summary.

    Attributes:
        draws: the fit's parameters and hyperparameters, before any update. Read `params` and `hyper`.
        units: how standardised units map to the target's.
        solver: None if the parameters came from `from_params`.
        target: the name of the target column, if `y` was a name.
        counts: the training rows that hold each feature, by weight.
        trace: an array for each figure, with an item for each sweep or epoch.
        one_hot: the fields that give a row at most one feature, of value 1.
        probes: some encoded training rows for `diagnose`; in a loaded model, only each draw's score on them.
        ending: where the solver stopped. It is not saved.
        given_chains: the chains that `from_params` was given. Read `chains`.
        lookups: the columns that an id determines, and their values.
        overlay: what `update` has changed.
        saved_newcomer: what the fit expected of unseen features, in a model that was saved after an update.
    """

    model: FM
    task: Task
    encoder: Encoder
    draws: Draw
    units: Target
    is_posterior: bool
    solver: Solver | None = None
    target: Hashable | None = None
    n_rows: int | None = None
    counts: Float[np.ndarray, " features"] | None = None
    trace: Mapping[str, np.ndarray] = field(default_factory=dict)
    one_hot: tuple[int, ...] = ()
    probes: csr_array | Float[np.ndarray, "draws probes"] | None = None
    ending: Ending | None = None
    given_chains: int = 1
    overlay: Overlay | None = None
    saved_newcomer: Newcomer | None = None
    lookups: Lookups | None = None

    @property
    def params(self) -> FMParams:
        """The draws, chain after chain, in standardised units."""
        return self._merged.params

    @property
    def hyper(self) -> Mapping[str, Float[Array, "draws ..."]]:
        """Each draw's hyperparameters, under the names of the NumPyro model's sites."""
        return (self._merged if "noise_weights" in self.draws.hyper else self.draws).hyper

    @property
    def state(self) -> Any:
        """The solver's last state, if this is the result of `fit` itself."""
        return self.ending and self.ending.states[-1]

    @property
    def plain_task(self) -> Task:
        """The task without the settings that compiled code need not tell apart."""
        return plain(self.task)

    @property
    def labels(self) -> tuple[Any, ...] | None:
        """A classification's labels in order. For `Binary` the second is the positive one."""
        return self.units.labels

    @property
    def n_draws(self) -> int:
        return len(self.draws.params.bias)

    @property
    def chains(self) -> int:
        return getattr(self.solver, "chains", self.given_chains)

    @property
    def newcomer(self) -> Newcomer:
        return self.expectations.newcomer

    @cached_property
    def expectations(self) -> Expectations:
        if self.overlay:
            return self.overlay.expectations
        noisy = noise_fields(self.task, self.encoder)
        return Expectations(
            self.draws, self.encoder, self.counts, self.model.linear, self.one_hot, noisy, self.saved_newcomer
        )

    def catalogue(self, number: int) -> Catalogue:
        """The ids of a field, as items."""
        return self.remembered(
            ("catalogue", number), lambda: whole_catalogue(self.encoder, self.lookups, number)
        )

    def remembered(self, name: Hashable, build: Callable[[], Kept]) -> Kept:
        """What is worked out once for many calls."""
        if name not in self._memory:
            self._memory[name] = build()
        return self._memory[name]

    def weights_of(self, columns: Int[np.ndarray, " features"], draws: slice = slice(None)) -> Weights:
        """Of columns of a design matrix. An unseen feature is its field's average."""
        fields = columns - self.encoder.n_features
        theta = stacked(tables(self.draws, self.overlay, np.where(fields < 0, columns, 0), draws=draws))
        if (is_unseen := fields >= 0).any():
            theta[:, is_unseen, :-1] = np.asarray(self.newcomer.mean)[draws, fields[is_unseen]]
            theta[:, is_unseen, -1] = 1
        return theta

    @cached_property
    def _memory(self) -> dict[Hashable, Any]:
        return {}

    @cached_property
    def _merged(self) -> Draw:
        if self.overlay is None:
            return self.draws
        return jax.device_put(tables(self.draws, self.overlay, np.arange(self.encoder.n_features)))

    def __repr__(self) -> str:
        source = (
            "given parameters" if self.solver is None else f"{self.solver.describe()} on {self.n_rows:,} rows"
        )
        lines = [f"{type(self.task).__name__} FM of rank {self.model.rank}, from {source}"]
        lines[0] += ", updates included" * bool(self.overlay or self.saved_newcomer)
        lines += [f"  {line}" for line in self.encoder.describe()]
        if isinstance(self.task, Ranking):
            lines.append(self._ranks(self.task))
        elif isinstance(self.task, Binary) and self.labels:
            negative, positive = self.labels
            lines.append(f"predicts the probability of {positive!r} against {negative!r} ({self.task.link})")
        elif self.labels:
            lines.append(f"labels: {listing(self.labels, most=12)}")
        elif self.units.levels:
            lines.append("predictions are clipped to [{:g}, {:g}]".format(*self.units.levels))
        if self.is_posterior:
            made = getattr(self.solver, "draws", self.n_draws) * self.chains
            thinned = f", thinned from {made:,} to fit in max_bytes" if self.n_draws < made else ""
            lines.append(f"draws: {self.n_draws:,}{f' in {self.chains} chains' * (self.chains > 1)}{thinned}")
        if "noise_precision" in self.hyper:
            noise = self.units.scale * np.mean(np.asarray(self.hyper["noise_precision"]) ** -0.5)
            lines.append(f"noise standard deviation: {noise:.4g}")
        return "\n".join(lines + self._losses())

    def _ranks(self, task: Ranking) -> str:
        loss = f" ({task.loss} loss)" * bool(task.loss)
        if task.item is None:
            return f"ranks the rows of each {task.group!r}{loss}"
        columns = self.catalogue(field_number(self.encoder, task.item, "item", self.one_hot)).columns
        found = listing([(self.encoder.column_names or [])[at] for at in columns[1:]])
        use = ", but only SGD learns from that" * (task.loss == "squared")
        return f"ranks {task.item!r}{loss}" + f", and looks up {found} by it{use}" * bool(found)

    def _losses(self) -> list[str]:
        if "loss" not in self.trace:
            return []
        name, power = {Regression: ("RMSE", 0.5), Ranking: ("loss", 1)}.get(type(self.task), ("log loss", 1))
        is_ranking, steps = isinstance(self.task, Ranking), self.trace["step"]
        held_out, at = self.trace.get("validation_ndcg" if is_ranking else "validation_loss"), -1
        if held_out is not None and patience_of(self.solver, self.task):
            at = int(held_out.argmax() if is_ranking else held_out.argmin())
        loss = self.trace["loss"][at] ** power
        lines = [f"training {name}{' of one draw' * self.is_posterior}: {loss:.4g}, during step {steps[at]}"]
        if held_out is not None:
            name = "NDCG@10" if is_ranking else name
            lines.append(f"validation {name}: {held_out[at] ** power:.4g}, at step {steps[at]}")
        return lines


def check_fitted(fitted: Fitted) -> Fitted:
    if not isinstance(fitted, Fitted):
        raise TypeError(f"Expected the result of fit, load or from_params, not {type(fitted).__name__}.")
    return fitted


def check_posterior(fitted: Fitted, function: str) -> None:
    if isinstance(check_fitted(fitted).task, Ranking) and not fitted.is_posterior:
        raise ValueError(
            f"{function} needs a posterior, which only regression, binary and ordinal fits give."
        )
    if not fitted.is_posterior:
        raise ValueError(
            f"{function} needs a posterior, not a point estimate: fit with solver=Gibbs() or NUTS()."
        )
    if fitted.n_draws < 2:
        raise ValueError(f"{function} needs more than one draw: raise the solver's draws or max_bytes.")


def from_params(
    params: FMParams | Mapping[str, Any], encoder: Encoder | None = None, task: Task | None = None
) -> Fitted:
    """Wrap your own parameters, so that `predict`, `evaluate` and `save` work on them.

    Args:
        params: one `FMParams`, a posterior with a leading axis of draws, or NumPyro's samples of a model
            built on `jaxfm.bayes.prior`, grouped by chain or not. Scores are in the target's own units.
        encoder: the one that made your rows; by default, matrix columns are the features as they are.
        task: `Regression()` by default. Unless `Binary` names its link, it is logit for one set of
            parameters, as under SGD, and probit for a posterior, as in `jaxfm.bayes.model`.
    """
    draw, chains = _read_draws(params)
    bias, _, factors = draw.params
    n_features, rank, is_posterior = *factors.shape[1:], len(bias) > 1
    encoder, task = encoder or identity(n_features), task or Regression()
    if encoder.n_features != n_features:
        raise ValueError(f"params has {n_features:,} features, but the encoder has {encoder.n_features:,}.")
    if isinstance(task, Binary) and task.link is None:
        task = replace(task, link="probit" if is_posterior else "logit")
    if ("noise_shape" in draw.hyper) != bool(task.noise_by):
        raise ValueError("The task's noise_by must be the one that the samples were drawn with.")
    hyper, has_linear = draw.hyper, True
    if "field_precision" in hyper and np.shape(hyper.get("field_mean", ()))[1:-1] == (encoder.n_fields,):
        has_linear = hyper["field_mean"].shape[2] > rank
    else:
        hyper = {name: part for name, part in hyper.items() if not name.startswith("field_")}
    model, units = FM(rank, linear=has_linear), task.fixed_target()
    fitted = Fitted(model, task, encoder, Draw(draw.params, hyper), units, is_posterior, given_chains=chains)
    return on_device(replace(fitted, one_hot=id_fields(encoder)))


def _read_draws(params: Any) -> tuple[Draw, int]:
    """A copy with one leading axis, chain after chain, and the number of chains."""
    if not isinstance(params, FMParams | Mapping):
        raise TypeError(
            f"params must be FMParams or a dict of NumPyro's samples, not {type(params).__name__}."
        )
    given = draw_from_sites(params) if isinstance(params, Mapping) else Draw(params, {})
    sites = {
        name: np.array(part, np.float32) for name, part in (given.params._asdict() | given.hyper).items()
    }
    leading, linear, factors = (sites[name].shape for name in FMParams._fields)
    if len(leading) > 2 or 0 in leading or not linear or linear[:-1] != leading or factors[:-1] != linear:
        raise ValueError(
            "params must have shapes [], [n] and [n, rank], after the same [draws] or [chains, draws] if "
            f"any, not {leading}, {linear} and {factors}."
        )
    for name, part in sites.items():
        if part.shape[: len(leading)] != leading:
            raise ValueError(f"{name} must begin with the axes {leading}, as bias does, not {part.shape}.")
        sites[name] = part.reshape(math.prod(leading), *part.shape[len(leading) :])
    return draw_from_sites(sites), leading[0] if len(leading) == 2 else 1


def on_device(fitted: Fitted) -> Fitted:
    """Check draws from outside and move them. Gathers on the device are unchecked, so sizes must be right."""
    if isinstance(fitted.task, Ordinal) != ("cutpoints" in fitted.hyper):
        raise ValueError('Ordinal needs "cutpoints" in the dict of samples, and no other task takes them.')
    n, fields, k = fitted.encoder.n_features, fitted.encoder.n_fields, fitted.model.linear + fitted.model.rank
    shapes: dict[str, tuple[int, ...]] = {
        "linear": (n,),
        "factors": (n, fitted.model.rank),
        "field_mean": (fields, k),
        "field_precision": (fields, k, k),
        "field_scale": (fields, k),
        "noise_weights": (n,),
        "noise_shape": (len(column_tuple(fitted.task.noise_by)),),
        "cutpoints": (len(fitted.units.levels) - 1,),
        "side_weights": (sum(len(side.typical) for side in fitted.encoder.sides), k),
        "side_precision": (groups := sum(len(side.groups) for side in fitted.encoder.sides), k, k),
        "side_scale": (groups, k),
        "mean": (fields, fitted.model.rank + 1),
        "covariance": (fields, fitted.model.rank + 1, fitted.model.rank + 1),
        "noise_factor": (fields,),
        "penalty": (fields, 2),
    }
    newcomer = fitted.saved_newcomer._asdict() if fitted.saved_newcomer else {}
    if newcomer and (newcomer["mean"] is None or (fitted.is_posterior and newcomer["covariance"] is None)):
        raise ValueError("What is expected of unseen features is incomplete.")
    if fitted.solver and fitted.encoder.sides and "side_weights" not in fitted.hyper:
        raise ValueError("side_weights is missing.")
    for name, array in {**fitted.params._asdict(), **fitted.hyper, **newcomer}.items():
        if array is None:
            continue
        if array.shape != (shape := (fitted.n_draws, *shapes.get(name, ()))):
            raise ValueError(f"{name} must have the shape {shape} here, not {array.shape}.")
        if not np.isfinite([array.min(initial=0), array.max(initial=0)]).all():
            raise ValueError(f"{name} holds NaN or infinite values.")
        if name.startswith("noise") and not (array > 0).all():
            raise ValueError(f"{name} must be positive.")
    if fitted.counts is not None and (fitted.counts.shape != (n,) or not (fitted.counts >= 0).all()):
        raise ValueError(f"counts must be {n:,} numbers from 0.")
    if (np.diff(fitted.hyper.get("cutpoints", [])) < 0).any():
        raise ValueError("cutpoints must rise.")
    if fitted.chains < 1 or fitted.n_draws % fitted.chains:
        raise ValueError(f"{fitted.n_draws:,} draws do not make {fitted.chains} chains.")
    return replace(fitted, draws=jax.device_put(fitted.draws))


def id_fields(encoder: Encoder) -> tuple[int, ...]:
    names = {str(name) for name, kind in encoder.kinds.items() if isinstance(kind, Id)}
    return tuple(number for number, name in enumerate(encoder.field_names) if name in names)


def noise_fields(task: Task, encoder: Encoder) -> list[int]:
    allowed = id_fields(encoder) if encoder.kinds else range(encoder.n_fields)
    return [field_number(encoder, name, "noise_by", allowed) for name in column_tuple(task.noise_by)]


def field_number(encoder: Encoder, name: Hashable, argument: str, allowed: Sequence[int]) -> int:
    """The field of a column. A whole number that names no column is that field."""
    number = None
    if str(name) in encoder.field_names:
        number = encoder.field_names.index(str(name))
    elif isinstance(name, Integral) and name not in encoder.kinds:
        number = int(name)
    if number is None or number not in allowed:
        ids = listing([encoder.field_names[at] for at in allowed]) or "none"
        raise ValueError(f"{argument} takes id columns, which {name!r} is not. There are: {ids}.")
    return number
