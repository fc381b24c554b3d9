"""The one host loop that drives Gibbs, ALS and SGD: progress, validation, early stopping and kept draws."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from tqdm import tqdm

from jaxfm.solvers import ALS, SGD, Gibbs
from jaxfm.solvers.problem import Draw, Run, without_padding
from jaxfm.tasks import Regression
from jaxfm.workflow.beliefs import Batch, one_draw, summarise
from jaxfm.workflow.fitted import Fitted
from jaxfm.workflow.predict import fit_of_rows

Callback = Callable[[dict[str, float]], Any]


class Validation(NamedTuple):
    batches: list[Batch]
    y: Float[np.ndarray, " rows"]


class Outcome(NamedTuple):
    draws: Draw
    trace: dict[str, np.ndarray]
    state: Any = None


def drive(
    outline: Fitted,
    solver: Gibbs | ALS | SGD,
    run: Run,
    key: PRNGKeyArray,
    *,
    thinning: int,
    validation: Validation | None,
    progress: bool,
    callback: Callback | None,
) -> Outcome:
    """Run every chain of `solver`. `outline` is the `Fitted` to be, with the shapes of its draws."""
    is_sampler = isinstance(solver, Gibbs)
    kept_steps = (
        range(solver.steps, solver.warmup, -thinning)[: solver.draws // thinning]
        if isinstance(solver, Gibbs)
        else ()
    )
    patience = solver.patience if isinstance(solver, SGD) and validation else None
    store, judge = _Store(max(len(kept_steps) * outline.chains, 1)), _Judge(outline, validation)
    records: list[dict[str, float]] = []
    with tqdm(total=solver.steps * outline.chains, desc=type(solver).__name__, disable=not progress) as bar:
        for chain in range(outline.chains):
            state, best = run.init(), (math.inf, 0)
            for step in range(1, solver.steps + 1):
                state, figures = run.step(_step_key(key, chain, step), state, run.data)
                record = {"chain": chain, "step": step, **_in_target_units(outline, jax.device_get(figures))}
                if not all(map(math.isfinite, record.values())):
                    raise FloatingPointError(solver.explain_divergence(step))
                is_kept = step in kept_steps
                if validation or is_kept or step == solver.steps:
                    draw = without_padding(jax.device_get(run.draw(state)), outline.encoder.n_features)
                if validation:
                    record["validation_loss"] = judge.loss(draw, is_kept)
                    best = min(best, (record["validation_loss"], step))
                if is_kept:
                    store.append(draw)
                elif not is_sampler and step == (best[1] if patience else solver.steps):
                    store.replace(draw)
                records.append(record)
                bar.set_postfix({name: record[name] for name in record if "loss" in name}, refresh=False)
                bar.update()
                if callback:
                    callback(dict(record))
                if patience and step - best[1] >= patience:
                    break
    if store.draws is None or not all(np.isfinite(part[-1]).all() for part in jax.tree.leaves(store.draws)):
        raise FloatingPointError(solver.explain_divergence(step))
    return Outcome(
        store.draws, {name: np.array([record[name] for record in records]) for name in records[0]}, state
    )


@jax.jit
def _step_key(key: PRNGKeyArray, chain: int, step: int) -> PRNGKeyArray:
    return jax.random.fold_in(key, (np.uint32(2**22) * chain.astype("uint32")) + step.astype("uint32"))


def _in_target_units(outline: Fitted, figures: dict[str, Any]) -> dict[str, float]:
    """A deviance becomes a mean squared error, or a log loss."""
    unit = outline.units.scale**2 if isinstance(outline.task, Regression) else 0.5
    return {name: unit * float(value) for name, value in figures.items()}


class _Store:
    """Kept draws, in host memory that is reserved once."""

    def __init__(self, size: int) -> None:
        self.size, self.count = size, 0
        self.draws: Draw | None = None

    def append(self, draw: Draw) -> None:
        self.draws = self.draws or jax.tree.map(lambda part: _aligned((self.size, *part.shape)), draw)
        jax.tree.map(lambda whole, part: whole.__setitem__(self.count, part), self.draws, draw)
        self.count += 1

    def replace(self, draw: Draw) -> None:
        self.count = 0
        self.append(draw)


def _aligned(shape: tuple[int, ...]) -> np.ndarray:
    """JAX takes over an array on a 64-byte boundary without copying it, which halves the peak memory."""
    room = np.empty(math.prod(shape) + 16, np.float32)
    first = -room.ctypes.data % 64 // 4
    return room[first : first + math.prod(shape)].reshape(shape)


class _Judge:
    """The validation loss of the average of the kept draws so far, or before those of the latest one."""

    def __init__(self, outline: Fitted, validation: Validation | None) -> None:
        self.outline, self.validation, self.count = outline, validation, 0
        self.sum: Any = None

    def loss(self, draw: Draw, is_kept: bool) -> float:
        assert self.validation is not None
        is_regression = isinstance(self.outline.task, Regression)
        if is_kept or not self.count:
            found = summarise(one_draw(self.outline, *draw), self.validation.batches, fit_of_rows).astype(
                float
            )
            self.sum = (np.add if is_regression else np.logaddexp)(self.sum, found) if self.count else found
            self.count += is_kept
        count = max(self.count, 1)
        if is_regression:
            return float(np.mean((self.sum / count - self.validation.y) ** 2)) * self.outline.units.scale**2
        return float(np.log(count) - self.sum.mean())
