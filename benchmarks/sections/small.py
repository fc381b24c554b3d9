"""Jobs so small that their overhead is all there is."""

from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd

from benchmarks import simulated
from benchmarks.bench import Bench
from benchmarks.simulated import ML_100K_IDS
from benchmarks.table import Row, Rows, duration, surviving, under
from jaxfm import SGD, Gibbs

COMMANDS = "fit rows.csv --target y --out model --quiet", "predict model rows.csv"
HANDFUL = 8
GROWTH_MB = 20  # what an allocator may add by itself


def small(bench: Bench) -> Rows:
    """Small jobs.

    The command is a whole process with default settings, on 768 rows of 8 numbers and a binary label. The
    predictions are from two ids at rank 16, in batches of 1 to 5,000 rows. Growth is that of resident memory
    over the second half of the thousand calls.
    """
    yield from surviving("The command", _command(bench))
    for name, solver in (("200 draws", Gibbs()), ("a point estimate", SGD())):
        yield from surviving(name, _predictions(bench, name, solver))


def _command(bench: Bench) -> Rows:
    split = simulated.dense(768, 8, 1)
    with TemporaryDirectory() as folder:
        pd.DataFrame(split.train | {"y": split.y > 0}).to_csv(Path(folder, "rows.csv"), index=False)
        for words in map(str.split, COMMANDS):
            first, second = (bench.command(words, Path(folder), {"XDG_CACHE_HOME": folder}) for _ in range(2))
            row = under(f"`jaxfm {words[0]}`, the second time", second, 3)
            yield row._replace(against=f"the first: {duration(first)}")


def _predictions(bench: Bench, name: str, solver: Gibbs | SGD) -> Rows:
    split = simulated.ids(20_000, ML_100K_IDS, 5000)
    ours = bench.ours("serving", split=split, solver=bench.solver(solver), calls=max(bench.size(1000), 2))
    for kind, seconds in ours["one row"].items():
        yield under(f"One warm row from {kind}, {name}", seconds, 1e-3)
    count, growth = ours["compilations"], ours["growth"] / 1e6
    yield Row(f"A thousand batches, {name}: compilations", str(count), "", f"≤ {HANDFUL}", count <= HANDFUL)
    yield Row(
        f"A thousand batches, {name}: growth",
        f"{round(growth)} MB",
        "",
        f"< {GROWTH_MB} MB",
        growth < GROWTH_MB,
    )
