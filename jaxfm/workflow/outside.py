"""Parameters from outside a fit: the user's own, and those of a file."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from jaxfm.data.columns import column_tuple
from jaxfm.data.encoder import Encoder, identity
from jaxfm.models import Model, Params
from jaxfm.models.core import blank_params
from jaxfm.models.fm import FM, FMParams
from jaxfm.solvers.problem import Draw, draw_from_sites
from jaxfm.tasks import Binary, Ordinal, Regression, Task
from jaxfm.workflow.fitted import Fitted, id_fields


def from_params(
    params: Params | Mapping[str, Any], encoder: Encoder | None = None, task: Task | None = None
) -> Fitted:
    """Wrap your own parameters, so that `predict`, `evaluate` and `save` work on them.

    Args:
        params: any model's pytree, a posterior with a leading axis of draws, or NumPyro's samples of a model
            built on `jaxfm.bayes.prior`, grouped by chain or not. Scores are in the target's own units.
        encoder: the one that made your rows; by default, matrix columns are the features as they are.
        task: `Regression()` by default. Unless `Binary` names its link, it is logit for one set of
            parameters, as under SGD, and probit for a posterior, as in `jaxfm.bayes.model`.
    """
    draw, chains = _read_draws(params)
    bias, _, factors = draw.params[:3]
    (n_features, rank), is_posterior = factors.shape[1:], len(bias) > 1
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
    model: Model = FM(rank, linear=has_linear) if isinstance(draw.params, FMParams) else draw.params.model()
    units = task.fixed_target()
    fitted = Fitted(model, task, encoder, Draw(draw.params, hyper), units, is_posterior, given_chains=chains)
    return on_device(replace(fitted, one_hot=id_fields(encoder)))


def _read_draws(params: Any) -> tuple[Draw, int]:
    """A copy with one leading axis, chain after chain, and the number of chains."""
    if not isinstance(params, Params | Mapping):
        raise TypeError(
            f"params must be FMParams, its kin, or a dict of NumPyro's samples, not {type(params).__name__}."
        )
    given = draw_from_sites(params) if isinstance(params, Mapping) else Draw(params, {})
    given = jax.tree.map(
        lambda part: np.array(part, np.float32), given, is_leaf=lambda part: isinstance(part, list)
    )
    leading, linear, factors = (part.shape for part in given.params[:3])
    if len(leading) > 2 or 0 in leading or not linear or linear[:-1] != leading or factors[:-1] != linear:
        raise ValueError(
            "params must have shapes [], [n] and [n, rank], after the same [draws] or [chains, draws] if "
            f"any, not {leading}, {linear} and {factors}."
        )
    for name, part in (named_arrays(given.params) | given.hyper).items():
        if part.shape[: len(leading)] != leading:
            raise ValueError(f"{name} must begin with the axes {leading}, as bias does, not {part.shape}.")
    flat = jax.tree.map(lambda part: part.reshape(math.prod(leading), *part.shape[len(leading) :]), given)
    return flat, leading[0] if len(leading) == 2 else 1


def named_arrays(params: Any) -> dict[str, Any]:
    """A pytree's leaves, under names such as `network.layers.0.weight`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(params)
    }


def on_device(fitted: Fitted) -> Fitted:
    """Check draws from outside and move them. Gathers on the device are unchecked, so sizes must be right."""
    if isinstance(fitted.task, Ordinal) != ("cutpoints" in fitted.hyper):
        raise ValueError('Ordinal needs "cutpoints" in the dict of samples, and no other task takes them.')
    n = fitted.encoder.n_features
    fields = fitted.encoder.n_fields
    own = fitted.model_fields
    width = fitted.model.width(own.count if own else 1)
    k = fitted.model.linear + width
    rest = named_arrays(blank_params(fitted.model, own)) if own else {}
    if own and len(own.numbers) != n:
        raise ValueError(f"fields must have {n:,} items.")
    shapes: dict[str, tuple[int, ...]] = {name: part.shape for name, part in rest.items()} | {
        "linear": (n,),
        "factors": (n, width),
        "field_mean": (fields, k),
        "field_precision": (fields, k, k),
        "field_scale": (fields, k),
        "noise_weights": (n,),
        "noise_shape": (len(column_tuple(fitted.task.noise_by)),),
        "cutpoints": (len(fitted.units.levels) - 1,),
        "side_weights": (sum(len(side.typical) for side in fitted.encoder.sides), k),
        "side_precision": (groups := sum(len(side.groups) for side in fitted.encoder.sides), k, k),
        "side_scale": (groups, k),
        "mean": (fields, width + 1),
        "covariance": (fields, width + 1, width + 1),
        "noise_factor": (fields,),
        "penalty": (fields, 2),
    }
    newcomer = fitted.saved_newcomer._asdict() if fitted.saved_newcomer else {}
    if newcomer and (newcomer["mean"] is None or (fitted.is_posterior and newcomer["covariance"] is None)):
        raise ValueError("What is expected of unseen features is incomplete.")
    if fitted.solver and fitted.encoder.sides and "side_weights" not in fitted.hyper:
        raise ValueError("side_weights is missing.")
    for name, array in {**named_arrays(fitted.params), **fitted.hyper, **newcomer}.items():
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
