"""A fitted model as one safetensors file with JSON metadata. docs/file-format.md describes it."""

import json
import os
from dataclasses import asdict, fields, replace
from typing import Any

import jax
import numpy as np
import safetensors
from scipy.sparse import csr_array

from jaxfm.data.arrow import cell_text
from jaxfm.data.encoder import from_state, to_state
from jaxfm.data.lookup import Lookups
from jaxfm.io.limits import beyond_memory
from jaxfm.models import Model
from jaxfm.models.core import blank_params, with_tables
from jaxfm.models.fields import Fields
from jaxfm.models.fm import FM, FMParams, Prior
from jaxfm.solvers import Solver
from jaxfm.solvers.l2 import L2
from jaxfm.solvers.problem import Draw
from jaxfm.tasks import Task
from jaxfm.tasks.target import Target
from jaxfm.workflow.atomic import write_whole
from jaxfm.workflow.fitted import Fitted, check_fitted
from jaxfm.workflow.newcomer import Newcomer
from jaxfm.workflow.outside import named_arrays, on_device
from jaxfm.workflow.predict import probe_scores
from jaxfm.workflow.settings import kinds_of

FORMAT = 2
_CSR = "data", "indices", "indptr"


def save(fitted: Fitted, path: str | os.PathLike[str]) -> None:
    """Write everything that prediction needs. A file already at `path` is replaced only by a whole one."""
    for value, base in ((check_fitted(fitted).model, Model), (fitted.task, Task), (fitted.solver, Solver)):
        if value is not None and type(value) not in kinds_of(base).values():
            home = f"jaxfm/{base.__name__.lower()}s/__init__.py"
            raise TypeError(f"load could not open a {type(value).__name__}: import it in {home}.")
    encoder_meta, encoder_arrays = to_state(fitted.encoder)
    groups: dict[str, Any] = {
        "encoder": encoder_arrays,
        "params": named_arrays(fitted.params),
        "hyper": fitted.hyper,
    }
    groups["trace"] = fitted.trace
    groups["probes"] = {"score": probe_scores(fitted)}
    groups["features"] = {"counts": fitted.counts}
    if fitted.overlay or fitted.saved_newcomer:
        groups["newcomer"] = fitted.newcomer._asdict()
    if fitted.model_fields:
        groups["params"]["fields"] = fitted.model_fields.numbers
    if fitted.lookups:
        groups["lookups"] = {name: getattr(fitted.lookups.matrix, name) for name in _CSR}
    arrays = {
        f"{group}/{name}": array
        for group in groups
        for name, array in groups[group].items()
        if array is not None
    }
    meta = {
        "format": FORMAT,
        "model": {"kind": type(fitted.model).__name__, **asdict(fitted.model)},
        "task": _settings(fitted.task),
        "solver": fitted.solver and _settings(fitted.solver),
        "units": asdict(fitted.units),
        "encoder": encoder_meta,
        "lookups": list(fitted.lookups.columns.items()) if fitted.lookups else [],
        **{name: getattr(fitted, name) for name in ("is_posterior", "target", "n_rows", "one_hot", "chains")},
    }
    write_whole(path, arrays, {"jaxfm": json.dumps(meta, default=_plain)})


def load(path: str | os.PathLike[str]) -> Fitted:
    """Read what `save` wrote. It runs no code from the file."""
    with open(path, "rb") as file:
        opening = file.read(9)
    if opening[8:] != b"{":
        is_short = len(opening) < 9
        reason = "is empty or cut short" if is_short else "is not a jaxfm model: it is another kind of file"
        raise ValueError(f"{path} {reason}.")
    if excess := beyond_memory(os.path.getsize(path)):
        raise MemoryError(f"Loading {path} {excess}. Fit it with a lower rank or fewer draws.")
    try:
        with safetensors.safe_open(path, "np") as file:
            if "jaxfm" not in (metadata := file.metadata() or {}):
                raise ValueError(f"{path} is not a jaxfm model: it is a safetensors file of another kind.")
            groups: dict[str, dict[str, np.ndarray]] = {}
            for key in file.keys():  # noqa: SIM118  # It is not a dict.
                group, _, name = key.partition("/")
                groups.setdefault(group, {})[name] = file.get_tensor(key)
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} is cut short or damaged: {error}") from error
    try:
        meta = json.loads(metadata["jaxfm"])
        if meta["format"] <= FORMAT:
            return on_device(_rebuild(meta, groups))
    except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
        raise ValueError(f"{path} is a damaged jaxfm model: {error!r}") from error
    raise ValueError(
        f"{path} has the newer format {meta['format']}, and this jaxfm reads up to {FORMAT}. Upgrade it."
    )


def _settings(value: Any) -> dict[str, Any]:
    """A task's or solver's settings. An optimiser is code, so it is left out."""
    own = {field.name: getattr(value, field.name) for field in fields(value) if field.name != "optimizer"}
    if isinstance(own.get("l2"), L2):
        return {"kind": type(value).__name__, "settings": own | {"l2": None}, "L2": asdict(own["l2"])}
    return {"kind": type(value).__name__, "settings": own}


def _plain(value: Any) -> Any:
    """NumPy's numbers become Python's, and labels such as dates become the text that they are matched by."""
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else cell_text(value)


def _rebuild(meta: dict[str, Any], groups: dict[str, dict[str, Any]]) -> Fitted:
    task, solver = (
        part and kinds_of(base)[part["kind"]](**part["settings"])
        for base, part in ((Task, meta["task"]), (Solver, meta["solver"]))
    )
    if solver and "L2" in meta["solver"]:
        solver = replace(solver, l2=L2(**meta["solver"]["L2"]))
    units: dict[str, Any] = {
        name: tuple(value) if isinstance(value, list) else value for name, value in meta["units"].items()
    }
    encoder, lookups = from_state(meta["encoder"], groups["encoder"]), None
    if meta.get("lookups"):
        shape = encoder.n_features, encoder.n_features + encoder.n_fields
        matrix = csr_array(tuple(groups["lookups"][name] for name in _CSR), shape)
        matrix.check_format()
        columns = range(len(encoder.kinds))
        lookups = Lookups(
            {columns[owner]: tuple(columns[at] for at in own) for owner, own in meta["lookups"]}, matrix
        )
    settings: dict[str, Any] = {
        name: Prior(**value) if name == "prior" else value for name, value in meta["model"].items()
    }
    model, arrays = kinds_of(Model)[settings.pop("kind", "FM")](**settings), groups["params"]
    params = FMParams(*(arrays[name] for name in FMParams._fields))
    if not isinstance(model, FM):
        blank = blank_params(model, Fields(arrays["fields"], encoder.n_features))
        leaves = [arrays[name] for name in named_arrays(blank)]
        params = with_tables(jax.tree.unflatten(jax.tree.structure(blank), leaves), params)
    newcomer = groups.get("newcomer")
    return Fitted(
        model=model,
        task=task,
        encoder=encoder,
        lookups=lookups,
        draws=Draw(params, groups.get("hyper", {})),
        units=Target(**units),
        is_posterior=meta["is_posterior"],
        solver=solver,
        target=meta["target"],
        n_rows=meta["n_rows"],
        counts=groups.get("features", {}).get("counts"),
        trace=groups.get("trace", {}),
        one_hot=tuple(meta["one_hot"]),
        probes=groups.get("probes", {}).get("score"),
        given_chains=meta["chains"],
        saved_newcomer=Newcomer._make(map(newcomer.get, Newcomer._fields)) if newcomer else None,
    )
