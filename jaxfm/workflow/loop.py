"""The one host loop that drives Gibbs, ALS and SGD: progress, validation, early stopping and kept draws."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, PRNGKeyArray
from tqdm import tqdm

from jaxfm.solvers import ALS, SGD, Gibbs
from jaxfm.solvers.problem import Draw, Problem, derive_key, without_padding

Callback = Callable[[dict[str, float]], Any]


class Outcome(NamedTuple):
    draws: Draw
    trace: dict[str, np.ndarray]
    state: Any = None


def drive(
    solver: Gibbs | ALS | SGD,
    problem: Problem,
    key: PRNGKeyArray,
    *,
    thinning: int,
    loss_unit: float,
    judge: Callable[[Draw, bool], float] | None,
    progress: bool,
    callback: Callback | None,
) -> Outcome:
    """Run every chain of `solver`.

    Args:
        loss_unit: what the solver's deviance is multiplied by in the trace.
        judge: the validation loss, given a draw and whether it joins the posterior.
    """
    chains, sampled = 1, range(0)
    if isinstance(solver, Gibbs):
        chains, sampled = solver.chains, range(solver.steps, solver.warmup, -thinning)[::-1]
    patience = solver.patience if isinstance(solver, SGD) and judge else None
    run, draws = solver.prepare(problem), None
    records: list[dict[str, float]] = []
    with tqdm(total=solver.steps * chains, desc=type(solver).__name__, disable=not progress) as bar:
        for chain in range(chains):
            state, best = run.init(), (math.inf, 0)
            for step in range(1, solver.steps + 1):
                state, figures = run.step(derive_key(key, chain, step), state, run.data)
                losses = {name: loss_unit * float(value) for name, value in jax.device_get(figures).items()}
                if not all(map(math.isfinite, losses.values())):
                    raise FloatingPointError(solver.explain_divergence(step))
                is_kept = step in sampled or step == solver.steps
                if judge or is_kept:
                    draw = without_padding(jax.device_get(run.draw(state)), len(problem.fields))
                if judge:
                    losses["validation_loss"] = judge(draw, step in sampled)
                    best = min(best, (losses["validation_loss"], step))
                if step == best[1] if patience else is_kept:
                    draws = draws or _reserve(draw, chains * len(sampled) or 1)
                    _put(draws, chain * len(sampled) + sampled.index(step) if sampled else 0, draw)
                records.append({"chain": chain, "step": step, **losses})
                bar.set_postfix(losses, refresh=False)
                bar.update()
                if callback:
                    callback(dict(records[-1]))
                if patience and step - best[1] >= patience:
                    break
            # A step's loss is from before its update, so it says nothing of the last one.
            at = (chain + 1) * len(sampled) - 1
            if draws is None or not all(np.isfinite(part[at]).all() for part in jax.tree.leaves(draws)):
                raise FloatingPointError(solver.explain_divergence(step))
    assert draws is not None
    trace = {name: np.array([record[name] for record in records]) for name in records[0]}
    return Outcome(draws, trace, state)


def _reserve(draw: Draw, count: int) -> Draw:
    """Host memory for `count` draws like this one."""
    return jax.tree.map(lambda part: _aligned((count, *part.shape)), draw)


def _put(draws: Draw, at: int, draw: Draw) -> None:
    for whole, part in zip(jax.tree.leaves(draws), jax.tree.leaves(draw), strict=True):
        whole[at] = part


def _aligned(shape: tuple[int, ...]) -> Float[np.ndarray, "..."]:
    """JAX takes over an array on a 64-byte boundary without copying it, which halves the peak memory."""
    room = np.empty(math.prod(shape) + 16, np.float32)
    first = -room.ctypes.data % 64 // 4
    return room[first : first + math.prod(shape)].reshape(shape)
