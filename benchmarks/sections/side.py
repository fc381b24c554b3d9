"""Side tables and history."""

from statistics import fmean

from benchmarks import datasets, simulated, sweeps
from benchmarks.bench import Bench
from benchmarks.figures import rmse
from benchmarks.sections import shared
from benchmarks.sections.shapes import SLACK
from benchmarks.table import Row, Rows, at_most, duration, memory, under
from jaxfm import FM, Ordinal

HISTORY_RMSE = 0.8199


def everything(bench: Bench) -> Rows:
    """MovieLens with side tables, history, `Ordinal` and `noise_by`.

    MovieLens-100K also has the day of each rating. Settings were chosen on validation rows cut from the
    training rows.
    """
    options = {"history": True, "task": Ordinal(noise_by=["user", "item"])}
    split = bench.load(datasets.ml_100k_described, more=("day",))
    ours = bench.fit(split, sweeps.EVERYTHING_100K, model=FM(20), **options)
    yield at_most("MovieLens-100K u1, rank 20, RMSE", rmse(split, ours), 0.875, "myFM, as published: 0.8808")
    yield under("Cold fit", ours["seconds"], 60)
    split = bench.load(datasets.ml_1m_described)
    ours = bench.fit(split, sweeps.EVERYTHING_1M, model=FM(64), **options)
    yield at_most("MovieLens-1M, rank 64, RMSE", rmse(split, ours), 0.814)
    yield Row("Cold fit", duration(ours["seconds"]))


def history(bench: Bench) -> Rows:
    """MovieLens-1M, ids and history, rank 32, Gibbs.

    myFM has relation blocks and prior groups. Its time is that of the first sweep at which its running
    average reaches the target, without the time spent checking. If it stopped short, the ratio is a lower
    bound.
    """
    split, limit = shared.ml_1m(bench), bench.limit(sweeps.HISTORY_MYFM_SECONDS)
    ours = bench.fit(split, sweeps.HISTORY, model=FM(32), history=True)
    myfm = bench.peer(
        "myfm_until",
        split=split,
        rank=32,
        rmse=HISTORY_RMSE,
        least=0,
        most=bench.steps(300),
        history=True,
        limit=limit,
    )
    yield from shared.race(split, ours, myfm, HISTORY_RMSE, 25)


def noise_columns(bench: Bench) -> Rows:
    """Ten columns of pure noise in each side table.

    MovieLens-100K u1 at rank 10, with five numbers and five ids beside the real attributes. Each figure is
    the mean of 2 keys.
    """
    real = bench.load(datasets.ml_100k_described)
    without, noisy = (
        fmean(rmse(split, bench.fit(split, sweeps.NOISE_COLUMNS, model=FM(10), key=key)) for key in range(2))
        for split in (real, simulated.with_noise(real))
    )
    yield at_most("RMSE", noisy, without + 0.001, f"without them: {without:.4f}")


def attributes(bench: Bench) -> Rows:
    """A million ids, each with 10 of 100,000 attributes.

    There are two rows an id, and the rank is 8. Memory is the peak of the whole process, less the kept draws.
    "In proportion" allows a fifth more than tenfold.
    """
    splits = (simulated.described(bench.size(count), bench.size(100_000)) for count in (100_000, 1_000_000))
    small, large = (bench.fit(split, sweeps.ATTRIBUTES, model=FM(8)) for split in splits)
    for label, part in (("Set-up", "set_up"), ("A sweep", "step"), ("Memory", "peak_gb")):
        base, ours = (memory(run) if part == "peak_gb" else duration(run[part]) for run in (small, large))
        yield Row(
            label, ours, f"100,000 ids: {base}", "in proportion", large[part] <= 10 * SLACK * small[part]
        )
