"""One iteration of NumPyro's NUTS kernel, as a step of the workflow's loop.

`MCMC.run` would take several times as long to compile: many small programs to start, and each operation of
the kernel again for every site. Here there are two programs, and the sites are one vector.
"""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray
from numpyro import handlers
from numpyro.distributions.transforms import biject_to
from numpyro.infer import init_to_mean
from numpyro.infer.hmc import hmc
from numpyro.infer.util import constrain_fn, potential_energy

from jaxfm.data.packed import in_slots, pack
from jaxfm.models.fm import FMParams
from jaxfm.solvers import numpyro_model
from jaxfm.solvers.problem import HYPER_SITES, Draw, Figures, Problem, Run, draw_from_sites, filled
from jaxfm.solvers.variates import normal_at
from jaxfm.tasks import Ordinal, Regression

_JITTER = 0.3  # about the prior's mean, in unconstrained units


class State(NamedTuple):
    kernel: Any  # NumPyro's, without its keys
    sites: dict[str, Array]


def prepare(problem: Problem, warmup: int, target_accept: float) -> Run:
    packed, place = pack(problem.matrix, len(problem.y), steps=2**30)
    data = jax.device_put((packed, *(in_slots(part, packed, place) for part in (problem.y, problem.weight))))
    model, key = _bound_model(problem), jax.eval_shape(jax.random.key, 0)
    shapes = jax.eval_shape(partial(_prior_mean, model), key, data)
    unravel = ravel_pytree(jax.tree.map(lambda part: np.zeros(part.shape, part.dtype), shapes))[1]
    init_kernel, sample_kernel = hmc(
        potential_fn_gen=lambda *data: lambda z: potential_energy(model, data, {}, unravel(z)), algo="NUTS"
    )
    tracing = threading.Lock()  # NumPyro's handlers are global, and chains on a mesh have a thread each

    @jax.jit
    def start(key: PRNGKeyArray, data: tuple) -> Any:
        with tracing:
            z = ravel_pytree(_prior_mean(model, key, data))[0]
            z += _JITTER * normal_at(key, jnp.ones(len(z), "u4"), jnp.arange(len(z), dtype="u4"))
            settings = {"target_accept_prob": target_accept, "trajectory_length": None}
            return _with_key(init_kernel(z, warmup, model_args=data, rng_key=key, **settings), None)

    @jax.jit
    def iterate(key: PRNGKeyArray, kernel: Any, data: tuple) -> tuple[State, Figures]:
        with tracing:
            kernel = _with_key(sample_kernel(_with_key(kernel, key), data), None)
            sites = constrain_fn(model, data, {}, unravel(kernel.z), return_deterministic=True)
        kept = {name: sites[name] for name in (*FMParams._fields, *HYPER_SITES) if name in sites}
        return State(kernel, kept), {"diverging": kernel.diverging, "num_steps": kernel.num_steps}

    def step(key: PRNGKeyArray, state: State, data: tuple) -> tuple[State, Figures]:
        return iterate(key, state.kernel if state.kernel.i else start(key, data), data)

    def as_draw(state: State) -> Draw:
        fields = problem.model_fields
        return draw_from_sites(state.sites | ({"model_fields": fields.numbers} if fields else {}))

    blank = iterate.eval_shape(key, start.eval_shape(key, data), data)[0]
    return Run(
        lambda: jax.tree.map(lambda part: filled(part.shape, 0, part.dtype), blank), step, data, as_draw
    )


def _bound_model(problem: Problem) -> Callable:
    task = problem.task
    if isinstance(task, Regression | Ordinal):
        task = replace(task, noise_by=problem.noise_fields)
    settings: dict[str, Any] = {
        "model": problem.model,
        "task": task,
        "n_features": len(problem.fields),
        "fields": problem.fields,
        "side": problem.side,
        "model_fields": problem.model_fields.numbers if problem.model_fields else None,
    }
    return lambda rows, y, weights: numpyro_model.model(rows, y, weights=weights, **settings)


def _prior_mean(model: Callable, key: PRNGKeyArray, data: tuple) -> dict[str, Float[Array, "..."]]:
    """Of each latent site, unconstrained."""
    at_mean = handlers.substitute(handlers.seed(model, key), substitute_fn=init_to_mean)
    return {
        name: biject_to(site["fn"].support).inv(site["value"])
        for name, site in handlers.trace(at_mean).get_trace(*data).items()
        if site["type"] == "sample" and not site["is_observed"]
    }


def _with_key(kernel: Any, key: PRNGKeyArray | None) -> Any:
    """The adaptation's own key is never used, as it does not search for a first step size."""
    return kernel._replace(rng_key=key, adapt_state=kernel.adapt_state._replace(rng_key=key))
