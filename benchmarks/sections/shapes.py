"""How cost depends on the shape of the data. All of it is simulated."""

from benchmarks import simulated
from benchmarks.bench import Bench
from benchmarks.simulated import ML_1M_IDS, ML_10M_IDS
from benchmarks.split import Split
from benchmarks.table import Row, Rows, ahead, duration, faster, memory, millions
from jaxfm import FM, Gibbs

SHORT = Gibbs(warmup=0, draws=2)
SLACK = 1.2  # for targets that say "about" or "in proportion", since single timings are noisy


def predict(bench: Bench) -> Rows:
    """Posterior prediction, 2 fields, rank 32.

    100,000 rows and 100 draws, with MovieLens-1M's numbers of ids. jaxfm's time includes encoding the table.
    """
    split = simulated.ids(bench.size(50_000), ML_1M_IDS, bench.size(100_000))
    ours = bench.fit(split, Gibbs(warmup=0, draws=100), model=FM(32))
    myfm = bench.peer("myfm", split=split, rank=32, sweeps=bench.steps(105))
    yield ahead(
        "Rows × draws a second",
        millions(ours["rate"]),
        f"myFM: {millions(myfm['rate'])}",
        ours["rate"] / myfm["rate"],
        10,
    )
    yield Row("First call, which compiles", duration(ours["first_predict"]))
    yield Row("Second call", duration(ours["predict"]))


def compiling(bench: Bench) -> Rows:
    """Compiling in a cold Gibbs fit, rank 16.

    The time includes tracing and lowering. "About" allows a fifth more.
    """
    rows = bench.size(20_000)
    for task, positives in (("Regression", 0), ("Binary", 0.3)):
        base = bench.fit(simulated.ids(rows, (200,) * 2, positives=positives), SHORT)["compiling"]
        yield Row(f"{task}, 2 fields", duration(base), "", "about 3 s at most", base <= 3 * SLACK)
        for name, split in (
            ("40 fields", simulated.ids(rows, (200,) * 40, positives=positives)),
            ("2,000 colours", simulated.matrix(rows, 2000, longest=2000, positives=positives)),
        ):
            seconds = bench.fit(split, SHORT)["compiling"]
            yield Row(f"{task}, {name}", duration(seconds), "", "about as for 2", seconds <= base * SLACK)


def scaling(bench: Bench) -> Rows:
    """Ten times the rows or features, rank 32, Gibbs.

    Memory is the peak of the whole process, input table included, less the kept draws. "In proportion" allows
    a fifth more than tenfold.
    """
    for name, base, shapes in (
        ("10 million rows", "1 million", [(1_000_000, ML_10M_IDS), (10_000_000, ML_10M_IDS)]),
        ("1 million features", "100,000", [(2_000_000, (size, size)) for size in (50_000, 500_000)]),
    ):
        splits = (_ids(bench, rows, sizes) for rows, sizes in shapes)
        small, large = (bench.fit(split, SHORT, model=FM(32)) for split in splits)
        for label, part in (("a sweep", "step"), ("set-up", "set_up")):
            against, met = f"{base}: {duration(small[part])}", large[part] <= 10 * SLACK * small[part]
            yield Row(f"{name}, {label}", duration(large[part]), against, "in proportion", met)
        against = f"{base}: {memory(small)}"
        yield Row(f"{name}, memory", memory(large), against, "< 4 GB", large["peak_gb"] < 4)


def ml_10m(bench: Bench) -> Rows:
    """MovieLens-10M's shape, rank 128, Gibbs.

    Ten million simulated rows of 70,000 and 10,700 ids. Each side's sweep is its second. Memory is the peak
    of the whole process, input table included, less the kept draws.
    """
    split = _ids(bench, 10_000_000, ML_10M_IDS)
    ours = bench.fit(split, SHORT, model=FM(128))
    yield Row("Memory", memory(ours), "", "< 6 GB", ours["peak_gb"] < 6)
    yield Row("Cold fit, 7 sweeps", f"{duration(ours['seconds'])}, {duration(ours['compiling'])} compiling")
    myfm = bench.peer("myfm_until", split=split, rank=128, most=2)
    yield faster("A sweep", ours["step"], "myFM", myfm["step"], 3)


def ragged(bench: Bench) -> Rows:
    """One row of 10,000 entries among a million of 10, rank 8, Gibbs."""
    rows, width = bench.size(1_000_000), bench.size(100_000)
    splits = (simulated.matrix(rows, width, longest) for longest in (0, bench.size(10_000)))
    even, uneven = (bench.fit(split, SHORT, model=FM(8)) for split in splits)
    for label, part in (
        ("A short cold fit", "seconds"),
        ("A sweep", "step"),
        ("Predicting every row", "predict"),
    ):
        yield Row(label, duration(uneven[part]), f"without that row: {duration(even[part])}")
    yield Row("Memory", memory(uneven), f"without that row: {memory(even)}")


def _ids(bench: Bench, rows: int, sizes: tuple[int, ...]) -> Split:
    return simulated.ids(bench.size(rows), tuple(map(bench.size, sizes)))
