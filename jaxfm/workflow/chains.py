"""A solver's chains, each on its own part of a mesh. A point solver has one chain."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from jaxfm import processes
from jaxfm.backend import costs
from jaxfm.mesh import divided, place
from jaxfm.solvers.problem import Draw, Problem, derive_key, without_padding

States = tuple[Any, ...]


class Chains:
    """Chains need no exchange, so they divide the devices among them before those divide the rows."""

    def __init__(self, solver: Any, problem: Problem) -> None:
        self.count, self._n_features = getattr(solver, "chains", 1), len(problem.fields)
        self._meshes = _parts_of_mesh(problem, self.count)
        self.run = solver.prepare(
            problem if len(self._meshes) == 1 else replace(problem, mesh=self._meshes[0])
        )
        self._data = [place(mesh, self.run.data) for mesh in self._meshes]
        self.first = self.run.init()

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

        if n_parts == 1:
            parts = [on_part(0)]
        else:
            # Each part of the mesh compiles for itself, and threads let them do so at once.
            threads = ThreadPoolExecutor(n_parts)
            pending = threads.map(on_part, range(n_parts))
            threads.shutdown(wait=False)
            parts = list(pending)
        results = [parts[chain % n_parts][chain // n_parts] for chain in range(self.count)]
        return tuple(state for state, _ in results), [figures for _, figures in results]

    def draw(self, state: Any) -> Draw:
        """On the host."""
        return without_padding(jax.device_get(self.run.draw(state)), self._n_features)


def _parts_of_mesh(problem: Problem, n_chains: int) -> list[Any]:
    """Each part holds all the rows, which no part of a mesh across processes could."""
    mesh = problem.mesh
    if mesh is None or processes.is_shared(mesh):
        return [mesh]
    count = math.gcd(n_chains, mesh.size)
    return divided(mesh, count if problem.matrix.nnz * count <= costs().device_entries * mesh.size else 1)
