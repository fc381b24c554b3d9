"""A model, a task and a solver, each as its one new file would hold it."""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.scipy.special import gammaln

from jaxfm.data.packed import in_slots
from jaxfm.models import FM, Model
from jaxfm.models.fields import Fields, by_field
from jaxfm.models.fm import Pool, look_up, sum_chunk
from jaxfm.solvers import Solver, penalty
from jaxfm.solvers.problem import Draw, Run
from jaxfm.tasks import Ordinal, Pointwise
from jaxfm.tasks.target import numbers


class FwFMParams(NamedTuple):
    bias: Any
    linear: Any
    factors: Any
    fields: Fields
    strength: Any  # [fields, fields]

    def model(self):
        return FwFM(self.factors.shape[-1])

    def pool(self, weights, value, field):
        linear, factors = weights
        return Pool((linear * value).sum(-1), by_field(factors * value[..., None], field, self.fields.count))

    def total(self, pooled, dropout=None):
        return pooled.own + jnp.einsum(
            "nfr,ngr,fg->n", pooled.factors, pooled.factors, jnp.triu(self.strength, 1)
        )


@dataclass(frozen=True)
class FwFM(Model):
    """An FM with a weight on each pair of fields (Pan et al. 2018)."""

    rank: int = 2

    def around(self, key, tables, fields):
        return FwFMParams(*tables, fields, jnp.ones((fields.count, fields.count)))


@dataclass(frozen=True)
class Poisson(Pointwise):
    """Counts, with log E[y] as the score."""

    def encode(self, y, target):
        return numbers(y)

    def mean(self, belief):
        return jnp.exp(belief.score)

    def log_likelihood(self, belief, y):
        return y * belief.score - jnp.exp(belief.score) - gammaln(y + 1)


@dataclass(frozen=True)
class FullBatch(Solver):
    """Adam on all the rows at once."""

    steps: int = 100

    @classmethod
    def fits(cls, model, task):
        return isinstance(model, FM) and isinstance(task, Pointwise) and not isinstance(task, Ordinal)

    def prepare(self, problem):
        packed, place = problem.pack(problem.matrix, len(problem.y))
        data = packed, in_slots(problem.y, packed, place), in_slots(problem.weight, packed, place)
        usage = penalty.usage(problem)
        first = penalty.first_penalty(problem, problem.task, usage, l2=0.0)
        params = penalty.scatter(jax.random.key(0), first, usage, problem.first_params())
        state = params, optax.adam(0.05).init(params)
        return Run(
            lambda: state, partial(full_step, problem.task.plain()), data, lambda state: Draw(state[0], {})
        )


@partial(jax.jit, static_argnums=0)
def full_step(task, key, state, data):
    (params, moments), (packed, y, weight) = state, data

    def loss(params):
        score = jax.vmap(partial(sum_chunk, partial(look_up, params)))(packed).score().ravel()
        return weight @ task.deviance(params.bias, score, y) / weight.sum()

    value, gradient = jax.value_and_grad(loss)(params)
    change, moments = optax.adam(0.05).update(gradient, moments)
    return (optax.apply_updates(params, change), moments), {"loss": value}
