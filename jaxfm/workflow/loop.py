"""The one host loop that drives every solver: progress, validation, kept draws and checkpoints."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import PRNGKeyArray
from tqdm import tqdm

from jaxfm import processes
from jaxfm.backend import aligned
from jaxfm.solvers import Solver
from jaxfm.solvers.problem import Draw, Problem
from jaxfm.solvers.sampler import Sampler
from jaxfm.workflow.chains import Chains, States
from jaxfm.workflow.checkpoint import Checkpoint
from jaxfm.workflow.stopping import Stopping, patience_of

Record = dict[str, float]
Callback = Callable[[Record], Any]


class Judge(NamedTuple):
    """A figure on held-out rows, given a draw and whether it joins the posterior."""

    name: str
    sign: int  # 1 if lower is better, and else −1
    measure: Callable[[Draw, bool], float]
    rows: int  # their checksum


class Onlookers(NamedTuple):
    judge: Judge | None
    progress: bool
    callback: Callback | None
    watch: Callable[[Draw], Any] | None
    checkpoint: Checkpoint | None
    loss_unit: float  # what the solver's deviance is multiplied by in the trace


class Ending(NamedTuple):
    """Where each chain stopped, for a later fit to go on from."""

    states: States
    step: int
    data: int  # the problem's fingerprint


class Outcome(NamedTuple):
    draws: Draw
    trace: dict[str, np.ndarray]
    ending: Ending


class _Position(NamedTuple):
    """A fit between two steps. It is replaced whole, so an interruption leaves the one or the other."""

    step: int
    states: States
    stopping: Stopping = Stopping()
    best: States = ()  # the states at `stopping.best_step`


def drive(
    solver: Solver,
    problem: Problem,
    key: PRNGKeyArray,
    resumed: Ending | None,
    thinning: int,
    onlookers: Onlookers,
) -> Outcome:
    """Run every chain of `solver`, from `resumed` if its states have the solver's shapes."""
    loop, checkpoint = _Loop(solver, problem, resumed, thinning, onlookers), onlookers.checkpoint
    if checkpoint and checkpoint.exists:
        loop.restore(checkpoint)
    total, name = solver.steps * loop.chains.count, type(solver).__name__
    try:
        with tqdm(total=total, initial=len(loop.records), desc=name, disable=not onlookers.progress) as bar:
            while not loop.is_over:
                processes.meet(problem.mesh)
                reports = loop.advance(key)
                if checkpoint and checkpoint.is_due():
                    loop.save(checkpoint)
                for record, draw in reports:
                    _report(onlookers, bar, record, draw)
    except BaseException:
        # Saving takes every process, and the others may not have been interrupted.
        if checkpoint and loop.records and not processes.is_shared(problem.mesh):
            loop.save(checkpoint)
        raise
    if checkpoint:
        loop.save(checkpoint)
    return loop.outcome()


class _Loop:
    """All chains advance in step, so that a result does not depend on how many run at once."""

    def __init__(
        self, solver: Solver, problem: Problem, resumed: Ending | None, thinning: int, onlookers: Onlookers
    ) -> None:
        self.solver, self.problem, self.judge, self.onlookers = solver, problem, onlookers.judge, onlookers
        self.chains = chains = Chains(solver, problem)
        if resumed and _shapes(resumed.states[0]) == _shapes(chains.first):
            self.position = _Position(resumed.step, chains.placed(resumed.states))
        else:
            self.position = _Position(0, chains.placed((chains.first,) * chains.count))
        self.last = self.position.step + solver.steps
        self.patience = self.judge and patience_of(solver, problem.task)
        self.records: list[Record] = []
        self.sampled, self.kept = range(0), None
        if isinstance(solver, Sampler):
            self.sampled = range(self.last, self.last - solver.draws, -thinning)[::-1]
            shape = chains.count, len(self.sampled)
            self.kept = jax.tree.map(lambda part: aligned(shape + part.shape), chains.draw(chains.first))

    @property
    def is_over(self) -> bool:
        position = self.position
        return position.step == self.last or bool(self.patience and position.stopping.is_over(self.patience))

    def advance(self, key: PRNGKeyArray) -> list[tuple[Record, Any]]:
        """Take a step. Returns each chain's record, and its draw if that was needed."""
        before, step, run = self.position, self.position.step + 1, self.chains.run
        states, figures = self.chains.advance(key, step, before.states)
        reports = [
            self._look(chain, step, *own) for chain, own in enumerate(zip(states, figures, strict=True))
        ]
        after = before._replace(step=step, states=states)
        if self.judge and self.patience:
            ((record, _),), (state,) = reports, states
            is_settling = bool(run.is_settling and run.is_settling(before.states[0], state))
            stopping = before.stopping.after(step, self.judge.sign * record[self.judge.name], is_settling)
            if run.on_plateau and step in stopping.setbacks:
                after = after._replace(states=self.chains.placed((run.on_plateau(state),)))
            after = after._replace(
                stopping=stopping, best=states if step == stopping.best_step else before.best
            )
            record["best_step"] = stopping.best_step
        self.records += [record for record, _ in reports]
        self.position = after
        return reports

    def outcome(self) -> Outcome:
        states, step = self.position.best or self.position.states, self.position.step
        draws = self.kept or jax.tree.map(lambda part: part[None, None], self.chains.draw(states[0]))
        # A step's loss is from before its update, so it says nothing of the last one.
        last = [part[:, -1] for part in jax.tree.leaves(draws)]
        if not np.isfinite([[part.min(initial=0), part.max(initial=0)] for part in last]).all():
            raise FloatingPointError(self.solver.explain_divergence(step))
        trace = _as_trace(sorted(self.records, key=lambda record: record["chain"]))
        return Outcome(
            jax.tree.map(lambda part: part.reshape(math.prod(part.shape[:2]), *part.shape[2:]), draws),
            self.chains.run.review(trace, self.sampled),
            Ending(states, self.position.stopping.best_step or step, self.problem.fingerprint),
        )

    def save(self, checkpoint: Checkpoint) -> None:
        step, states, stopping, best = self.position
        trace = _as_trace([record for record in self.records if record["step"] <= step])
        arrays = {"states": states, "best": () if best is states else best, "kept": self._kept_by(step)}
        checkpoint.write(step, {"stopping": stopping, "has_best": bool(arrays["best"])}, arrays, trace)

    def restore(self, checkpoint: Checkpoint) -> None:
        step, notes, chains = checkpoint.step, checkpoint.notes, self.chains
        stopping = Stopping(*notes["stopping"])
        states = chains.placed(checkpoint.read("states", self.position.states))
        best = chains.placed(checkpoint.read("best", states)) if notes["has_best"] else ()
        self.position = _Position(step, states, stopping, best or (states if stopping.best_step else ()))
        kept = self._kept_by(step)
        jax.tree.map(np.copyto, kept, checkpoint.read("kept", kept))
        trace = checkpoint.trace()
        self.records = [dict(zip(trace, values, strict=True)) for values in zip(*trace.values(), strict=True)]
        for at in range(self._n_kept_by(step)) if self.judge else ():  # It averages over the kept draws.
            for chain in range(chains.count):
                self.judge.measure(self._kept_at(chain, at), True)  # type: ignore[union-attr]

    def _look(self, chain: int, step: int, state: Any, figures: dict[str, Any]) -> tuple[Record, Any]:
        unit = self.onlookers.loss_unit
        record = {
            name: float(value) * (unit if name in ("loss", "objective") else 1)
            for name, value in figures.items()
        }
        if not all(map(math.isfinite, record.values())):
            raise FloatingPointError(self.solver.explain_divergence(step))
        is_kept = step in self.sampled
        draw: Any = self.chains.draw(state) if is_kept or self.judge or self.onlookers.watch else None
        if is_kept:
            jax.tree.map(np.copyto, self._kept_at(chain, self.sampled.index(step)), draw)
        if self.judge:
            record[self.judge.name] = self.judge.measure(draw, is_kept)
        return {"chain": chain, "step": step, **record}, draw

    def _kept_at(self, chain: int, at: int | slice) -> Draw:
        """A view."""
        return jax.tree.map(lambda part: part[chain, at, ...], self.kept)

    def _n_kept_by(self, step: int) -> int:
        return sum(each <= step for each in self.sampled)

    def _kept_by(self, step: int) -> list[Draw]:
        return [self._kept_at(chain, slice(self._n_kept_by(step))) for chain in range(self.chains.count)]


def _report(onlookers: Onlookers, bar: tqdm, record: Record, draw: Draw) -> None:
    shown = {name: value for name, value in record.items() if isinstance(value, float)}
    bar.set_postfix(shown, refresh=False)
    bar.update()
    if onlookers.watch:
        onlookers.watch(draw)
    if onlookers.callback:
        onlookers.callback(dict(record))


def _as_trace(records: list[Record]) -> dict[str, np.ndarray]:
    return {name: np.array([record[name] for record in records]) for name in (records[0] if records else ())}


def _shapes(state: Any) -> tuple:
    leaves, structure = jax.tree.flatten(state)
    return structure, list(map(np.shape, leaves))
