"""What a fit's result depends on, by which a checkpoint or another process is known to be of the same fit."""

import dataclasses
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxfm.models.fields import without_vocabulary
from jaxfm.solvers.problem import Problem, checksum
from jaxfm.workflow.fitted import Fitted
from jaxfm.workflow.loop import Ending, Judge

_TRIAL_STEPS = 2**14


def settings_of(model: Any, task: Any, solver: Any, key: PRNGKeyArray) -> dict[str, Any]:
    """As text. An optimiser is code, and has none."""
    found = {"key": str(np.asarray(jax.random.key_data(key)).tolist())}
    for part, value in {"model": model, "task": task, "solver": solver}.items():
        found[part] = type(value).__name__
        for field in dataclasses.fields(value) if value else ():
            if field.name != "optimizer":
                found[f"{part}'s {field.name}"] = repr(getattr(value, field.name))
    return found


def identity_of(
    blank: Fitted, problem: Problem, key: PRNGKeyArray, resumed: Ending | None, judge: Judge | None
) -> dict[str, Any]:
    optimizer, trial = getattr(blank.solver, "optimizer", None), None
    if optimizer is not None:
        params = without_vocabulary(problem.first_params())
        few = params._replace(linear=params.linear[:2], factors=params.factors[:2])
        trial = np.asarray(_trial(optimizer, few), float).tolist()
    units = blank.units
    return settings_of(blank.model, blank.task, blank.solver, key) | {
        "devices": f"{1 if problem.mesh is None else problem.mesh.size} × {jax.default_backend()}",
        "data": problem.fingerprint,
        "target": checksum(np.array([units.shift, units.scale], "f4"), repr(units.labels).encode()),
        "validation": judge and checksum(problem.total(judge.rows)),
        "start": checksum(resumed and resumed.step, *jax.tree.leaves(problem.start)),
        "optimizer": trial,
    }


@partial(jax.jit, static_argnums=0)
def _trial(optimizer: optax.GradientTransformation, params: Any) -> Float[Array, " marks"]:
    """An optimiser is known by what it does: the sizes of its steps under some made-up gradients."""
    optimizer, params = optax.with_extra_args_support(optimizer), jax.tree.map(jnp.ones_like, params)
    n_weights = sum(part.size for part in jax.tree.leaves(params))

    def loss(params: Any, slope: Array) -> Array:
        return slope * optax.tree.sum(params)

    def step(state: Any, number: Array) -> tuple[Any, Array]:
        value_fn = partial(loss, slope=4.0 ** (number % 3 - 1))
        value, gradient = jax.value_and_grad(value_fn)(params)
        change, state = optimizer.update(
            gradient, state, params, value=value, grad=gradient, value_fn=value_fn
        )
        return state, optax.tree.norm(change)

    n_steps = int(np.clip(2**26 // n_weights, 64, _TRIAL_STEPS))
    sizes = jax.lax.scan(step, optimizer.init(params), jnp.arange(n_steps))[1]
    return jnp.cumsum(sizes)[2 ** np.arange(n_steps.bit_length()) - 1]
