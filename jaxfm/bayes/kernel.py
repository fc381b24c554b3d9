"""The Gibbs step as a NumPyro kernel."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray
from numpyro.infer.mcmc import MCMCKernel
from scipy.sparse import csr_array

from jaxfm.data.rows import Rows, to_csr
from jaxfm.data.side import Side
from jaxfm.models.fm import FM
from jaxfm.solvers import gibbs
from jaxfm.solvers.numpyro_model import (
    Fields,
    all_sites,
    check_likelihood,
    check_side,
    checked_fields,
    checked_target,
    noise_field_numbers,
)
from jaxfm.solvers.problem import Problem, Run, without_padding
from jaxfm.tasks import Binary, Task


class GibbsState(NamedTuple):
    z: dict[str, Array]  # the sites
    sampler: gibbs.State  # with None for its empty arrays, on which parallel chains crash jax 0.11's compiler
    loss: Float[Array, ""]
    rng_key: PRNGKeyArray


class GibbsKernel(MCMCKernel):
    """Samples `jaxfm.bayes.model` with these settings, by the step of `jaxfm.Gibbs`.

    `MCMC.run` takes `rows`, `y` and optionally `weights`. They are laid out on the host, so
    `jit_model_args` must stay off.

    Example:
        >>> from numpyro.infer import MCMC
        >>> from jaxfm import Regression
        >>> kernel = GibbsKernel(model=FM(2), task=Regression(), n_features=3)
        >>> mcmc = MCMC(kernel, num_warmup=10, num_samples=20, progress_bar=False)
        >>> mcmc.run(jax.random.key(0), np.eye(3), np.array([0.5, -1.0, 0.5]))
        >>> mcmc.get_samples()["factors"].shape
        (20, 3, 2)
    """

    def __init__(
        self, *, model: FM, task: Task, n_features: int, fields: Fields = None, side: tuple[Side, ...] = ()
    ) -> None:
        if not isinstance(model, FM):
            raise TypeError("GibbsKernel needs an FM. For an FFM, run NUTS on jaxfm.bayes.model.")
        check_likelihood(task)
        if task == Binary("logit"):
            raise ValueError("GibbsKernel needs the probit link. For logit, run NUTS on jaxfm.bayes.model.")
        self._model = model
        self._task = Binary("probit") if isinstance(task, Binary) else task
        self._fields = checked_fields(n_features, fields)
        check_side(side, self._fields)
        self._side = side
        self._run: Run
        self._first: gibbs.State

    @property
    def sample_field(self) -> str:
        return "z"

    @property
    def default_fields(self) -> tuple[str, ...]:
        return ("z",)

    def get_diagnostics_str(self, state: GibbsState) -> str:
        return f"mean deviance {float(jnp.mean(state.loss)):.4f}"

    def init(
        self, rng_key: PRNGKeyArray, num_warmup: int, init_params: Any, model_args: tuple, model_kwargs: dict
    ) -> GibbsState:
        if init_params is not None:
            raise ValueError("GibbsKernel makes its own start; to continue a run, set post_warmup_state.")
        with jax.ensure_compile_time_eval():  # parallel chains call this under a trace
            self._run = gibbs.Gibbs(thin=1).prepare(self._problem(*model_args, **model_kwargs))
            self._first = self._run.init()
        first_state = partial(self._state, self._first, jnp.zeros((), "f4"))
        state = jax.jit(_for_each_chain(first_state, rng_key))(rng_key)
        # The first sweeps are not exact, so a short warm-up must not let them through.
        for _ in range(num_warmup, gibbs.START_SWEEPS):
            state = self.sample(state, model_args, model_kwargs)
        return state

    def sample(self, state: GibbsState, model_args: tuple, model_kwargs: dict) -> GibbsState:
        if any(isinstance(part, jax.core.Tracer) for part in jax.tree.leaves((model_args, model_kwargs))):
            raise ValueError("GibbsKernel lays its rows out on the host: use MCMC(jit_model_args=False).")
        # NumPyro makes the data constants, which XLA would spend minutes folding.
        data = jax.lax.optimization_barrier(self._run.data)

        def advance(state: GibbsState) -> GibbsState:
            key, next_key = jax.random.split(state.rng_key)
            whole = jax.tree.map(
                lambda first, part: part if first.size else first, self._first, state.sampler
            )
            sampler, figures = gibbs.step(self._model, type(self._task), key, whole, data)
            return self._state(sampler, figures["loss"], next_key)

        return _for_each_chain(advance, state.rng_key)(state)

    def _problem(
        self,
        rows: Rows | Float[ArrayLike, "rows features"],
        y: Float[ArrayLike, " rows"],
        weights: Float[ArrayLike, " rows"] | None = None,
    ) -> Problem:
        fields = self._fields
        if isinstance(rows, Rows):
            matrix = to_csr(rows, len(fields))
        else:
            matrix = csr_array(np.asarray(rows, np.float32))
        target = np.asarray(checked_target(y, self._task, matrix.shape[:1]), np.float64)
        is_finite = np.isfinite(matrix.data).all() and np.isfinite(target).all()
        if matrix.shape[1] != len(fields) or not is_finite:
            raise ValueError(f"rows must have {len(fields)} features, and rows and y must be finite.")
        weight = np.ones(len(target)) if weights is None else np.asarray(weights, np.float64)
        is_usable = ((weight >= 0) & np.isfinite(weight)).all() and weight.any()
        if weight.shape != target.shape or not is_usable:
            raise ValueError("weights must be one number from 0 for each row, and not all 0.")
        names = tuple(map(str, range(fields.max() + 1)))
        noisy = noise_field_numbers(self._task, fields)
        counted = np.flatnonzero(weight)
        matrix, target, weight = matrix[counted], target[counted], weight[counted]
        problem = Problem(self._model, self._task, matrix, target, weight, fields, names, noisy, self._side)
        if noisy:
            problem.check_noise_fields(problem.one_hot_fields())
        return problem

    def _state(self, sampler: gibbs.State, loss: Float[Array, ""], key: PRNGKeyArray) -> GibbsState:
        draw = without_padding(self._run.draw(sampler), len(self._fields))
        sampler = jax.tree.map(lambda part: part if part.size else None, sampler)
        return GibbsState(
            all_sites(self._model, self._task, self._fields, draw, self._side), sampler, loss, key
        )


def _for_each_chain(function: Callable[[Any], GibbsState], key: PRNGKeyArray) -> Callable[[Any], GibbsState]:
    """NumPyro leaves it to the kernel to map over vectorized chains, which show as a batch of keys."""
    is_batch = key.ndim > (0 if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) else 1)
    return jax.vmap(function) if is_batch else function
