"""The model, task and solver that the flags describe."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache

import click
import optax

from jaxfm import ALS, FM, L2, SGD, Binary, Gibbs, Prior, Regression
from jaxfm.cli.libfm.data import Data
from jaxfm.cli.libfm.flags import Flags
from jaxfm.solvers.gibbs import START_SWEEPS

_FLAT = 1e-12  # the precision that stands for no prior on the bias
_LADDER = (0.0, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0)
_FIRST_RUNG = 4
_descent = cache(optax.sgd)  # an optimiser that is made again is compiled again


def model_of(flags: Flags) -> FM:
    bias, linear, rank = flags.dim
    prior = Prior(bias=max([_FLAT, *flags.regular[:1]]) ** -0.5) if flags.method == "mcmc" else Prior()
    return FM(rank, bool(bias), bool(linear), prior)


def task_of(flags: Flags) -> Regression | Binary:
    if flags.task == "r":
        return Regression(clip=True, standardise=False)
    return Binary("logit" if flags.is_stochastic else "probit")


def warmup_of(flags: Flags) -> int:
    """The iterations that are left out of the average. A point estimate is the last one alone."""
    return min(START_SWEEPS, flags.iter - 1) if flags.method == "mcmc" else flags.iter - 1


def solver_of(flags: Flags, data: Data, field_names: tuple[str, ...]) -> Gibbs | ALS | SGD:
    l2 = _penalty(flags, data, field_names)
    if flags.method == "als":
        return ALS(flags.iter, l2)
    if flags.is_stochastic:
        return SGD(_descent(flags.learn_rate), flags.iter, batch_size=1, l2=l2, patience=None, rowwise=True)
    sampler = Gibbs(warmup_of(flags), flags.iter - warmup_of(flags), thin=1, extra_start=False)
    # The predictions are a running average, so only a saved model needs more than one draw.
    return sampler if flags.save_model else replace(sampler, max_bytes=1)


def choose_penalty(loss_of: Callable[[L2], float]) -> L2:
    """Walk down the validation loss, moving both penalties together and then each alone."""

    def penalty(rungs: tuple[int, int]) -> L2:
        return L2(0.0, _LADDER[rungs[0]], _LADDER[rungs[1]], per_row=True)

    loss = cache(lambda rungs: loss_of(penalty(rungs)))
    best = (_FIRST_RUNG, _FIRST_RUNG)
    for linear, factors in ((-1, -1), (1, 1), (-1, 0), (1, 0), (0, -1), (0, 1)):
        while True:
            near = best[0] + linear, best[1] + factors
            if min(near) < 0 or max(near) >= len(_LADDER) or loss(near) >= loss(best):
                break
            best = near
    return penalty(best)


def _penalty(flags: Flags, data: Data, field_names: tuple[str, ...]) -> L2:
    values = flags.regular or [0.0]
    count = data.n_groups
    if len(values) in (1, 3):
        bias, linear, factors = values * (3 // len(values))
        return L2(bias, linear, factors, flags.is_stochastic)
    if len(values) != 1 + 2 * count:
        by_group = f", or {1 + 2 * count} for {count} groups" * (count > 1)
        raise click.UsageError(f"-regular takes 1 or 3 values{by_group}, not {len(values)}")
    by_field = [[values[first + data.group_of[name]] for name in field_names] for first in (1, 1 + count)]
    return L2(values[0], by_field[0], by_field[1], flags.is_stochastic)
