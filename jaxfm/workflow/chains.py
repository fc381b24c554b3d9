"""A solver's chains, each on its own part of a mesh. A point solver has one chain."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import scipy.linalg  # noqa: F401  # It loads the LAPACK that XLA calls, so that its threads can be limited.
from jaxtyping import PRNGKeyArray
from threadpoolctl import ThreadpoolController

from jaxfm import processes
from jaxfm.backend import costs
from jaxfm.mesh import divided, place
from jaxfm.solvers import Solver
from jaxfm.solvers.problem import Draw, Problem, derive_key, without_padding

States = tuple[Any, ...]


class Chains:
    """Chains need no exchange, so they divide the devices among them before those divide the rows."""

    def __init__(self, solver: Solver, problem: Problem) -> None:
        self.count, self._n_features = getattr(solver, "chains", 1), len(problem.fields)
        self._meshes = _parts_of_mesh(problem, self.count)
        self.run = solver.prepare(
            problem if len(self._meshes) == 1 else replace(problem, mesh=self._meshes[0])
        )
        self._data = [place(mesh, self.run.data) for mesh in self._meshes]
        self.first, self._libraries = self.run.init(), ThreadpoolController()

    def placed(self, states: States) -> States:
        meshes = self._meshes * self.count
        return tuple(place(mesh, state, like=self.first) for mesh, state in zip(meshes, states, strict=False))

    def advance(self, key: PRNGKeyArray, step: int, states: States) -> tuple[States, list[dict[str, Any]]]:
        """One step of each chain, and its figures."""
        n_parts = len(self._meshes)

        def on_part(part: int) -> list[tuple[Any, Any]]:
            results = []
            for chain in range(part, self.count, n_parts):
                state, figures = self.run.step(derive_key(key, chain, step), states[chain], self._data[part])
                # Unlike fetching, this wait gives way to Ctrl-C.
                results.append((state, jax.device_get(jax.block_until_ready(figures))))
            return results

        # At a high rank LAPACK would start threads of its own, which spin against XLA's for the cores.
        with self._libraries.limit(limits=1, user_api="blas"):
            parts = _at_once(on_part, n_parts)
        results = [parts[chain % n_parts][chain // n_parts] for chain in range(self.count)]
        return tuple(state for state, _ in results), [figures for _, figures in results]

    def draw(self, state: Any) -> Draw:
        """On the host."""
        return without_padding(jax.device_get(self.run.draw(state)), self._n_features)


def _at_once(work: Callable[[int], Any], count: int) -> list[Any]:
    """Each part of a mesh compiles for itself, and threads let them do so side by side."""
    if count == 1:
        return [work(0)]
    threads = ThreadPoolExecutor(count)
    pending = threads.map(work, range(count))
    threads.shutdown(wait=False)
    return list(pending)


def _parts_of_mesh(problem: Problem, n_chains: int) -> list[Any]:
    """Each part holds all the rows, which no part of a mesh across processes could."""
    mesh = problem.mesh
    if mesh is None or processes.is_shared(mesh):
        return [mesh]
    count = math.gcd(n_chains, mesh.size)
    return divided(mesh, count if problem.matrix.nnz * count <= costs().device_entries * mesh.size else 1)
