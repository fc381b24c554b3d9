"""The result of a fit."""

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
from jaxfm.data.encoder import Encoder
from jaxfm.data.lookup import Lookups
from jaxfm.data.table import listing
from jaxfm.models import FM, Model
from jaxfm.models.fields import Fields
from jaxfm.solvers import SGD, Solver
from jaxfm.solvers.problem import Draw
from jaxfm.tasks import Binary, Ranking, Regression, Task
from jaxfm.tasks.target import Target
from jaxfm.workflow.catalogue import Catalogue, whole_catalogue
from jaxfm.workflow.loop import Ending
from jaxfm.workflow.newcomer import Expectations, Newcomer, uncached
from jaxfm.workflow.overlay import Overlay, Weights, stacked, tables

Kept = TypeVar("Kept")
NO_FIELD = -1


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

    model: Model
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
    def params(self) -> Any:
        """The draws, chain after chain, in standardised units."""
        return self._merged.params

    @property
    def hyper(self) -> Mapping[str, Float[Array, "draws ..."]]:
        """Each draw's hyperparameters, under the names of the NumPyro model's sites."""
        return (self._merged if "noise_weights" in self.draws.hyper else self.draws).hyper

    @property
    def model_fields(self) -> Fields | None:
        """Those of a field-aware model."""
        return getattr(self.draws.params, "fields", None)

    @cached_property
    def column_fields(self) -> Int[np.ndarray, " features+fields"]:
        """A field-aware model's field for each column of a design matrix.

        Where amounts have a field each, an unseen one has `NO_FIELD`: none was learned, so it adds nothing.
        """
        assert self.model_fields is not None
        own, shared = self.model_fields.numbers, self.encoder.fields
        unseen = np.full(self.encoder.n_fields, NO_FIELD, np.int32)
        unseen[shared] = own
        unseen[shared[unseen[shared] != own]] = NO_FIELD
        return np.append(own, unseen)

    @property
    def state(self) -> Any:
        """The solver's last state, if this is the result of `fit` itself."""
        return self.ending and self.ending.states[-1]

    @cached_property
    def plain_task(self) -> Task:
        """The task without the settings that compiled code need not tell apart."""
        return self.task.plain()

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

    def __getstate__(self) -> dict[str, Any]:
        """Like a saved model, a pickle or copy has no caches, solver's state or optimiser, which is code."""
        solver = replace(self.solver, optimizer=None) if isinstance(self.solver, SGD) else self.solver
        return vars(replace(self, solver=solver, ending=None, encoder=uncached(self.encoder)))

    def __repr__(self) -> str:
        source = f"{self.solver.describe()} on {self.n_rows:,} rows" if self.solver else "given parameters"
        source += ", updates included" * bool(self.overlay or self.saved_newcomer)
        kind = f"{type(self.task).__name__} {type(self.model).__name__}"
        lines = [f"{kind} of rank {self.model.rank}, from {source}"]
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
        columns = ranked_catalogue(self).columns
        found = listing([(self.encoder.column_names or [])[at] for at in columns[1:]])
        use = ", but only SGD learns from that" * (task.loss == "squared")
        return f"ranks {task.item!r}{loss}" + f", and looks up {found} by it{use}" * bool(found)

    def _losses(self) -> list[str]:
        if "loss" not in self.trace:
            return []
        name, power = loss_name(self.task)
        is_ranking, steps = isinstance(self.task, Ranking), self.trace["step"]
        held_out = self.trace.get("validation_ndcg" if is_ranking else "validation_loss")
        at = steps.searchsorted(self.trace["best_step"][-1]) if "best_step" in self.trace else -1
        loss = self.trace["loss"][at] ** power
        lines = [f"training {name}{' of one draw' * self.is_posterior}: {loss:.4g}, during step {steps[at]}"]
        if held_out is not None:
            name = "NDCG@10" if is_ranking else name
            lines.append(f"validation {name}: {held_out[at] ** power:.4g}, at step {steps[at]}")
        return lines


def loss_name(task: Task) -> tuple[str, float]:
    """How the trace's loss is shown: a name, and the power that it is raised to."""
    return {Regression: ("RMSE", 0.5), Ranking: ("loss", 1)}.get(type(task), ("log loss", 1))


def ranked_catalogue(fitted: Fitted) -> Catalogue:
    """The items of a `Ranking(item=)`."""
    assert isinstance(fitted.task, Ranking)
    return fitted.catalogue(field_number(fitted.encoder, fitted.task.item, "item", fitted.one_hot))


def check_fitted(fitted: Fitted) -> Fitted:
    if not isinstance(fitted, Fitted):
        raise TypeError(f"Expected the result of fit, load or from_params, not {type(fitted).__name__}.")
    return fitted


def check_plain(fitted: Fitted, function: str) -> FM:
    if not isinstance(model := check_fitted(fitted).model, FM):
        raise ValueError(
            f"{function} needs an FM, whose pairs are products of factors, not {type(model).__name__}."
        )
    return model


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
