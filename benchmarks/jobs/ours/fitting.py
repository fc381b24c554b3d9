"""Fitting and predicting."""

from functools import partial
from typing import Any

import jax
import numpy as np

import jaxfm
from benchmarks.jobs.meters import Timed, peak_bytes, timed
from benchmarks.jobs.ours.inputs import as_input, fitter
from benchmarks.machine import clock
from benchmarks.split import Split, spread, take
from jaxfm.solvers.gibbs import START_SWEEPS


class Curve:
    """A `watch` that notes the test error after each step, and what that costs."""

    def __init__(self, split: Split) -> None:
        self.test, self.y = as_input(split.test), split.y_test
        self.total, self.rmse = np.zeros(len(self.y)), []
        self.seconds = self.compiling = 0.0

    def __call__(self, draw: jaxfm.Fitted) -> None:
        run = timed(partial(jaxfm.predict, draw, self.test))
        self.seconds += run.seconds
        self.compiling += run.compiling
        self.total += run.result
        is_sampled = isinstance(draw.solver, jaxfm.Gibbs)
        prediction = self.total / (len(self.rmse) + 1) if is_sampled else run.result
        self.rmse.append(float(np.mean((prediction - self.y) ** 2) ** 0.5))


def fit(
    split: Split,
    levels: tuple[float, ...] = (),
    probes: int = 0,
    twice: bool = False,
    watched: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Fit with `options`, cold, and predict the test rows.

    Args:
        split: the rows.
        levels: those of the intervals whose coverage and time to find.
        probes: the number of test rows whose draws to return.
        twice: also time a second fit.
        watched: also find the test RMSE after each step, with the clock stopped.
        options: for `fitter`.
    """
    test, ticks, curve = as_input(split.test), [], Curve(split)
    work, began = fitter(split, **options), clock()

    def tick(_: Any) -> None:
        ticks.append(clock() - began - curve.seconds)

    fitted, seconds, compiling, _ = timed(partial(work, callback=tick, watch=curve if watched else None))
    seconds, compiling = seconds - curve.seconds, compiling - curve.compiling
    step = float(np.median(np.diff(ticks)))
    starting = START_SWEEPS * isinstance(fitted.solver, jaxfm.Gibbs)  # These are inside the first step.
    first, second = (timed(partial(jaxfm.predict, fitted, test)) for _ in range(2))
    kept_bytes = sum(part.nbytes for part in jax.tree.leaves((fitted.params, fitted.hyper)))
    found = {
        "seconds": seconds,
        "compiling": compiling,
        "times": ticks,
        "rmse": curve.rmse,
        "step": step,
        "steps": len(ticks) + starting * fitted.chains,
        "set_up": seconds - compiling - (ticks[-1] - ticks[0]) - (1 + starting) * step,
        "peak_gb": (peak_bytes() - kept_bytes) / 1e9,
        "prediction": first.result,
        "first_predict": first.seconds,
        "predict": second.seconds,
        "rate": len(split.y_test) * fitted.n_draws / second.seconds,
    }
    for level in levels:
        found[f"coverage {level}"] = coverage(fitted, split, level)
        found["interval"] = timed(partial(jaxfm.interval, fitted, test, level)).seconds
    if probes:
        draws = jaxfm.predict_draws(fitted, as_input(take(split.test, spread(len(split.y_test), probes))))
        found["draws"] = draws.reshape(fitted.chains, -1, draws.shape[1])
        found["sampling"] = ticks[-1] - ticks[-fitted.solver.draws - 1]
    if twice:
        found["second_fit"] = timed(partial(work, key=1)).seconds
    return found


def coverage(fitted: jaxfm.Fitted, split: Split, level: float) -> float:
    low, high = jaxfm.interval(fitted, as_input(split.test), level)
    return float(np.mean((low <= split.y_test) & (split.y_test <= high)))


def kernel(split: Split, model: jaxfm.FM, draws: int) -> dict[str, float]:
    """The time of a sweep of `GibbsKernel` under `MCMC`, as the difference of a long run and a short one."""
    runs = [run_kernel(split, model, jaxfm.Regression(), 5, samples) for samples in (2, 2, 2 + draws)]
    _, short, long = (run.seconds - run.compiling for run in runs)
    return {"step": (long - short) / draws}


def run_kernel(split: Split, model: jaxfm.FM, task: Any, warmup: int, draws: int) -> Timed:
    from numpyro.infer import MCMC

    arguments, settings = _for_numpyro(split, model, task)
    mcmc = MCMC(jaxfm.bayes.GibbsKernel(**settings), num_warmup=warmup, num_samples=draws, progress_bar=False)
    return timed(lambda: (mcmc.run(jax.random.key(0), *arguments), mcmc.get_samples()))


def nuts(split: Split, model: jaxfm.FM, seconds: float) -> dict[str, float]:
    """How many iterations NumPyro's NUTS makes on the same model in about `seconds`, once compiled."""
    from numpyro import infer

    arguments, settings = _for_numpyro(split, model, jaxfm.Regression())
    defaults = jaxfm.NUTS()
    sampler = infer.NUTS(
        partial(jaxfm.bayes.model, **settings),
        target_accept_prob=defaults.target_accept,
        init_strategy=infer.init_to_median,
    )
    state = sampler.init(jax.random.key(0), defaults.warmup, model_args=arguments)
    step = jax.jit(lambda state: sampler.sample(state, arguments, {}))
    spent, iterations = 0.0, 0
    while spent < seconds:
        state, took, compiling, _ = timed(partial(step, state))
        spent, iterations = spent + took - compiling, iterations + 1
    return {"seconds": spent, "iterations": iterations, "leapfrog_steps": int(state.num_steps)}


def matmul_peak() -> dict[str, float]:
    """Floating-point operations a second in a large float32 product, at its best."""
    matrix, product = jax.numpy.ones((2048, 2048), "f4"), jax.jit(jax.numpy.matmul)
    return {
        "flops": 2 * len(matrix) ** 3 / min(timed(lambda: product(matrix, matrix)).seconds for _ in range(8))
    }


def device() -> dict[str, str]:
    return {"name": jax.devices()[0].device_kind, "platform": jax.default_backend()}


def _for_numpyro(
    split: Split, model: jaxfm.FM, task: Any
) -> tuple[tuple[jaxfm.Rows, np.ndarray], dict[str, Any]]:
    encoder = jaxfm.encoder(split.train, categorical=list(split.train))
    y = (split.y - split.y.mean()) / split.y.std() if isinstance(task, jaxfm.Regression) else split.y
    settings = {"model": model, "task": task, "n_features": encoder.n_features, "fields": encoder.fields}
    return (jaxfm.encode(encoder, split.train), y), settings
