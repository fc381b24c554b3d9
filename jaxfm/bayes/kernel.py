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
from jaxfm.models.fm import FM
from jaxfm.solvers import gibbs
from jaxfm.solvers.numpyro_model import Fields, checked_fields, checked_target, noise_field_numbers
from jaxfm.solvers.problem import Problem, without_padding
from jaxfm.tasks import Binary, Task


class GibbsState(NamedTuple):
    z: dict[str, Array]  # the sites
    sampler: gibbs.State
    loss: Float[Array, ""]
    rng_key: PRNGKeyArray


class GibbsKernel(MCMCKernel):
    """Samples `jaxfm.bayes.model(rows, y, ...)` by the step of `jaxfm.Gibbs`. It takes that model's arguments.

    The rows are given here and not to `MCMC.run`, because they are laid out on the host once, before
    NumPyro traces anything. `num_warmup` must be at least 5, unless the run continues from a state.

    Example:
        kernel = GibbsKernel(rows, y, model=FM(8), task=Regression(), n_features=n, fields=fields)
        mcmc = MCMC(kernel, num_warmup=50, num_samples=200, num_chains=4, chain_method="sequential")
        mcmc.run(jax.random.key(0))
    """

    def __init__(
        self,
        rows: Rows | Float[ArrayLike, "rows features"],
        y: Float[ArrayLike, " rows"],
        *,
        model: FM,
        task: Task,
        n_features: int,
        fields: Fields = None,
        weights: Float[ArrayLike, " rows"] | None = None,
    ) -> None:
        if task == Binary("logit"):
            raise ValueError("GibbsKernel needs the probit link. For logit, run NUTS on jaxfm.bayes.model.")
        task, numbers = (
            Binary("probit") if isinstance(task, Binary) else task,
            checked_fields(n_features, fields),
        )
        matrix = (
            to_csr(rows, n_features) if isinstance(rows, Rows) else csr_array(np.asarray(rows, np.float32))
        )
        target = np.asarray(checked_target(y, task, matrix.shape[:1]), np.float64)
        weight = np.ones(len(target)) if weights is None else np.asarray(weights, np.float64)
        if matrix.shape[1] != n_features or not (
            np.isfinite(matrix.data).all() and np.isfinite(target).all()
        ):
            raise ValueError(f"rows must have {n_features} features, and rows and y must be finite.")
        if weight.shape != target.shape or not (np.isfinite(weight) & (weight > 0)).all():
            raise ValueError("weights must be one positive number for each row.")
        names, noisy = tuple(map(str, range(numbers.max() + 1))), noise_field_numbers(task, numbers)
        problem = Problem(model, task, matrix, target, weight, numbers, names, noisy)
        self._run, self._n_features = gibbs.Gibbs().prepare(problem), n_features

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
        if model_args or model_kwargs or init_params is not None:
            raise ValueError("GibbsKernel holds its data and makes its own start: call mcmc.run(key) alone.")
        if num_warmup < gibbs.START_SWEEPS:
            raise ValueError(f"num_warmup must be at least {gibbs.START_SWEEPS}: those sweeps are not exact.")
        first = self._run.init()
        return _for_each_chain(partial(self._state, first, jnp.zeros((), "f4")), rng_key)(rng_key)

    def sample(self, state: GibbsState, model_args: tuple, model_kwargs: dict) -> GibbsState:
        def advance(state: GibbsState) -> GibbsState:
            key, next_key = jax.random.split(state.rng_key)
            sampler, figures = self._run.step(key, state.sampler, self._run.data)
            return self._state(sampler, figures["loss"], next_key)

        return _for_each_chain(advance, state.rng_key)(state)

    def _state(self, sampler: gibbs.State, loss: Float[Array, ""], key: PRNGKeyArray) -> GibbsState:
        params, hyper = without_padding(self._run.draw(sampler), self._n_features)
        return GibbsState({**params._asdict(), **hyper}, sampler, loss, key)


def _for_each_chain(function: Callable[[Any], GibbsState], key: PRNGKeyArray) -> Callable[[Any], GibbsState]:
    """NumPyro leaves it to the kernel to map over vectorized chains, which show as a batch of keys."""
    is_batch = key.ndim > (0 if jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key) else 1)
    return jax.vmap(function) if is_batch else function
