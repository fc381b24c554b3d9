"""NumPyro's No-U-Turn sampler on the Bayesian FM."""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import PRNGKeyArray

from jaxfm.data.packed import in_slots, pack
from jaxfm.mesh import AXIS, divided
from jaxfm.solvers.problem import Draw, Problem, draw_from_sites
from jaxfm.solvers.sampler import Sampler
from jaxfm.tasks import Ordinal, Regression


@dataclass(frozen=True)
class NUTS(Sampler):
    """Hamiltonian Monte Carlo on `jaxfm.bayes.model`. It suits a few thousand rows; `Gibbs` is far faster.

    Attributes:
        warmup: iterations that adapt the step size and mass matrix.
        draws: iterations to keep, in each chain.
        chains: independent chains, run one after another, or side by side on a mesh.
        max_bytes: the memory for kept draws. More than fit are thinned.
        target_accept: the acceptance rate that sets the step size.
    """

    warmup: int = 300
    draws: int = 300
    target_accept: float = 0.99

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.target_accept < 1:
            raise ValueError(f"NUTS(target_accept=) must be between 0 and 1, not {self.target_accept!r}.")

    def sample(
        self, problem: Problem, key: PRNGKeyArray, thinning: int, progress: bool
    ) -> tuple[Draw, dict[str, np.ndarray]]:
        """The kept draws, chain after chain, and figures for each."""
        # NumPyro takes half a second to import, which other solvers need not pay.
        from numpyro import infer

        from jaxfm.solvers.numpyro_model import model

        packed, place = pack(problem.matrix, len(problem.y), steps=2**30)
        y, weights = (in_slots(values, packed, place) for values in (problem.y, problem.weight))
        task = problem.task
        if isinstance(task, Regression | Ordinal):
            task = replace(task, noise_by=problem.noise_fields)
        bound = partial(
            model,
            model=problem.model,
            task=task,
            n_features=len(problem.fields),
            fields=problem.fields,
            side=problem.side,
            model_fields=problem.model_fields.numbers if problem.model_fields else None,
        )
        kernel = infer.NUTS(bound, target_accept_prob=self.target_accept, init_strategy=infer.init_to_median)
        n_devices = math.gcd(self.chains, 1 if problem.mesh is None else problem.mesh.size)
        mcmc = infer.MCMC(
            kernel,
            num_warmup=self.warmup,
            num_samples=self.draws,
            num_chains=self.chains,
            thinning=thinning,
            chain_method="sequential" if n_devices == 1 else partial(_side_by_side, problem.mesh, n_devices),
            progress_bar=progress and n_devices == 1,
        )
        mcmc.run(key, packed, y, weights=weights, extra_fields=("diverging", "num_steps"))
        trace = {name: np.asarray(values) for name, values in mcmc.get_extra_fields().items()}
        if diverged := int(trace["diverging"].sum()):
            warnings.warn(
                f"NUTS diverged in {diverged} of {len(trace['diverging'])} draws, which may bias them. "
                "Raise NUTS(target_accept=), or use Gibbs.",
                stacklevel=4,
            )
        kept = self.draws // thinning
        steps = self.warmup + self.draws - thinning * np.arange(kept)[::-1]
        trace = {
            "chain": np.repeat(np.arange(self.chains), kept),
            "step": np.tile(steps, self.chains),
            **trace,
        }
        draw = draw_from_sites(mcmc.get_samples())
        return jax.tree.map(lambda part: np.asarray(part, np.float32), draw), trace


def _side_by_side(mesh: Any, n_devices: int, chain: Callable) -> Callable:
    """Each device runs its share of the chains, one after another."""
    some, spec = divided(mesh, mesh.size // n_devices)[0], PartitionSpec(AXIS)
    return jax.jit(
        jax.shard_map(partial(jax.lax.map, chain), mesh=some, in_specs=spec, out_specs=spec, check_vma=False)
    )
