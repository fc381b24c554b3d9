"""The quality of the posterior: intervals, mixing and convergence."""

from benchmarks import datasets, simulated, sweeps
from benchmarks.bench import Bench, Result
from benchmarks.figures import converged_share, effective_rate
from benchmarks.sections import shared
from benchmarks.table import Row, Rows, ahead, duration
from jaxfm import FM, Gibbs, Ordinal


def coverage(bench: Bench) -> Rows:
    """Test rows inside their intervals.

    In the simulated test rows, a tenth of each column is ids that training never saw.
    """
    levels = (0.5, 0.8, 0.9, 0.95)
    split = simulated.ids(bench.size(100_000), (2000, 1000), bench.size(20_000), unseen=0.1)
    ours = bench.fit(split, levels=levels)
    yield from (_covered("Simulated", ours, level) for level in levels)
    yield _covered("MovieLens-100K u1", shared.ml_100k_posterior(bench), 0.9)
    yield _covered("MovieLens-1M", shared.ml_1m_posterior(bench), 0.9)
    share = bench.fit(bench.load(datasets.ml_100k), model=FM(10), task=Ordinal(), levels=(0.9,))[
        "coverage 0.9"
    ]
    yield Row("MovieLens-100K u1, `Ordinal`, 90%", f"{share:.1%}", "", "≥ 90%", bool(share >= 0.9))


def mixing(bench: Bench) -> Rows:
    """Effective draws a second of the median test prediction.

    Effective size is the lesser of bulk and tail, and time is that of the sweeps after warm-up. The two Gibbs
    samplers have the same warm-up and number of draws. NUTS is stopped while warming up, and each of its
    iterations is counted as a whole effective draw.
    """
    (first, last), myfm = sweeps.span(bench.solver(sweeps.ML_1M_POSTERIOR)), shared.ml_1m_myfm(bench)
    seconds = myfm["times"][last - 1] - myfm["times"][first - 1]
    peer = effective_rate(myfm["draws"][None, first:last], seconds)
    rate = _rate(shared.ml_1m_posterior(bench))
    yield ahead("MovieLens-1M, rank 32", f"{rate:.3g}", f"myFM: {peer:.3g}", rate / peer, 10)

    split, limit = bench.load(datasets.ml_100k), 1 if bench.quick else 60
    nuts = bench.ours("nuts", split=split, model=FM(10), seconds=limit)
    rate, peer = _rate(shared.ml_100k_posterior(bench)), nuts["iterations"] / nuts["seconds"]
    against = f"NUTS: at most {peer:.3g} ({nuts['iterations']} iterations in {duration(nuts['seconds'])})"
    yield ahead("MovieLens-100K u1, rank 10", f"{rate:.3g}", against, rate / peer, 100)


def chains(bench: Bench) -> Rows:
    """Four chains of the default length on MovieLens-100K u1, rank 10."""
    split = bench.load(datasets.ml_100k)
    yield _converged(bench.fit(split, Gibbs(chains=4), model=FM(10), probes=shared.PROBES))


def rare(bench: Bench) -> Rows:
    """Probit with 0.5% positives.

    Four chains of the default length at rank 8, on 100,000 simulated rows of two id columns.
    """
    split = simulated.ids(bench.size(100_000), (500, 200), bench.size(100_000), positives=0.005)
    ours = bench.fit(split, Gibbs(chains=4), model=FM(8), probes=shared.PROBES)
    chance, order = ours["prediction"], ours["prediction"].argsort()
    for name, rows in (("all test rows", order), ("their likeliest 1%", order[-len(order) // 100 :])):
        expected, seen = chance[rows].sum(), split.y_test[rows].sum()
        # The training rows are as many as these, so their chance error is as large again.
        margin = 2 * (2 * seen) ** 0.5
        met = bool(abs(expected - seen) <= margin)
        target = f"within 2 standard errors: ± {margin:.0f}"
        yield Row(f"Positives expected in {name}", f"{expected:.0f}", f"seen: {seen}", target, met)
    yield _converged(ours)


def kernel(bench: Bench) -> Rows:
    """`GibbsKernel` under NumPyro's `MCMC`, on MovieLens-1M at rank 32."""
    step = bench.ours("kernel", split=shared.ml_1m(bench), model=FM(32), draws=bench.steps(50))["step"]
    own = shared.ml_1m_posterior(bench)["step"]
    ours = f"{duration(step)} ({step / own - 1:+.0%})"
    yield Row("A sweep, once compiled", ours, f"`fit`: {duration(own)}", "≤ +20%", step <= 1.2 * own)


def _covered(name: str, ours: Result, level: float) -> Row:
    share = ours[f"coverage {level}"]
    return Row(
        f"{name}, {level:.0%}", f"{share:.1%}", "", "within 2 points", bool(abs(share - level) <= 0.02)
    )


def _rate(ours: Result) -> float:
    return effective_rate(ours["draws"], ours["sampling"])


def _converged(ours: Result) -> Row:
    share = converged_share(ours["draws"])
    return Row("Predictions with R-hat under 1.05", f"{share:.1%}", "", "≥ 99%", share >= 0.99)
