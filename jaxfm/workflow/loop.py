"""The one host loop that drives Gibbs, ALS and SGD: progress, validation, early stopping and kept draws."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm import tqdm

from jaxfm.solvers import ALS, SGD, Gibbs
from jaxfm.solvers.problem import Draw, Problem, derive_key, without_padding
from jaxfm.tasks import Ranking, Task
from jaxfm.workflow.overlay import aligned

Callback = Callable[[dict[str, float]], Any]
_RANKING_PATIENCE = 3


class Judge(NamedTuple):
    """A figure on held-out rows, given a draw and whether it joins the posterior."""

    name: str
    sign: int  # 1 if lower is better, and else −1
    measure: Callable[[Draw, bool], float]


class Ending(NamedTuple):
    """Where each chain stopped, for a later fit to go on from."""

    states: tuple[Any, ...]
    step: int
    data: int  # the problem's fingerprint


class Outcome(NamedTuple):
    draws: Draw
    trace: dict[str, np.ndarray]
    ending: Ending | None = None


def drive(
    solver: Gibbs | ALS | SGD,
    problem: Problem,
    key: PRNGKeyArray,
    *,
    resumed: Ending | None,
    thinning: int,
    loss_unit: float,
    judge: Judge | None,
    progress: bool,
    callback: Callback | None,
    watch: Callable[[Draw], Any] | None = None,
) -> Outcome:
    """Run every chain of `solver`.

    Args:
        resumed: states to go on from, which are used if they have the solver's shapes.
        loss_unit: what the solver's deviance is multiplied by in the trace.
    """
    run, draws, states = solver.prepare(problem), None, []
    if resumed and _shapes(resumed.states[0]) != _shapes(run.init()):
        resumed = None
    done = resumed.step if resumed else 0
    chains, last, sampled = 1, done + solver.steps, range(0)
    if isinstance(solver, Gibbs):
        chains, sampled = solver.chains, range(last, done + solver.warmup, -thinning)[::-1]
    patience = judge and patience_of(solver, problem.task)
    records: list[dict[str, float]] = []
    with tqdm(total=solver.steps * chains, desc=type(solver).__name__, disable=not progress) as bar:
        for chain in range(chains):
            state, best = resumed.states[chain] if resumed else run.init(), (math.inf, 0)
            setbacks: list[int] = []
            is_settling = patience and run.is_settling
            for step in range(done + 1, last + 1):
                before, (state, figures) = state, run.step(derive_key(key, chain, step), state, run.data)
                losses = {
                    name: float(value) * (1 if name == "rate" else loss_unit)
                    for name, value in jax.device_get(figures).items()
                }
                if not all(map(math.isfinite, losses.values())):
                    raise FloatingPointError(solver.explain_divergence(step))
                is_kept = step in sampled or step == last
                if judge or watch or is_kept:
                    draw = without_padding(jax.device_get(run.draw(state)), len(problem.fields))
                if judge:
                    losses[judge.name] = judge.measure(draw, step in sampled)
                    best = min(best, (judge.sign * losses[judge.name], step))
                if step == best[1] if patience else is_kept:
                    kept = state, step
                    draws = draws or _reserve(draw, chains * len(sampled) or 1)
                    _put(draws, chain * len(sampled) + sampled.index(step) if sampled else 0, draw)
                records.append(
                    {"chain": chain, "step": step, **losses} | ({"best_step": best[1]} if patience else {})
                )
                bar.set_postfix(losses, refresh=False)
                bar.update()
                if watch:
                    watch(draw)
                if callback:
                    callback(dict(records[-1]))
                if is_settling and not is_settling(before, state):
                    is_settling = None
                if patience and step > best[1] and not is_settling:
                    setbacks.append(step)
                    # Each setback cuts the steps, so after many of them nothing moves any more.
                    if sum(each > best[1] for each in setbacks) >= patience or len(setbacks) >= 2 * patience:
                        break
                    state = run.on_plateau(state) if run.on_plateau else state
            # A step's loss is from before its update, so it says nothing of the last one.
            at = (chain + 1) * len(sampled) - 1
            if draws is None or not all(
                np.isfinite([part[at].min(initial=0), part[at].max(initial=0)]).all()
                for part in jax.tree.leaves(draws)
            ):
                raise FloatingPointError(solver.explain_divergence(step))
            states.append(kept[0])
    assert draws is not None
    trace = {name: np.array([record[name] for record in records]) for name in records[0]}
    return Outcome(draws, trace, Ending(tuple(states), kept[1], problem.fingerprint()))


def patience_of(solver: Any, task: Task) -> int | None:
    """The steps without a gain on validation rows after which a fit stops, and keeps its best."""
    return getattr(solver, "patience", _RANKING_PATIENCE if isinstance(task, Ranking) else None)


def _reserve(draw: Draw, count: int) -> Draw:
    """Host memory for `count` draws like this one."""
    return jax.tree.map(lambda part: aligned((count, *part.shape)), draw)


def _put(draws: Draw, at: int, draw: Draw) -> None:
    for whole, part in zip(jax.tree.leaves(draws), jax.tree.leaves(draw), strict=True):
        whole[at] = part


def _shapes(state: Any) -> tuple:
    leaves, structure = jax.tree.flatten(state)
    return structure, list(map(np.shape, leaves))
