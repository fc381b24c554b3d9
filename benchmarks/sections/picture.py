"""The README's picture."""

import os
from pathlib import Path
from tempfile import mkdtemp

from benchmarks import sweeps
from benchmarks.bench import CHECKOUT, Bench, Result
from benchmarks.machine import CORES, CPU_TIME
from benchmarks.sections import shared
from benchmarks.table import Row, Rows, duration

FILE = "error-against-time.svg"
STYLES = {
    "jaxfm, Gibbs": {"color": "#0b5cad", "linewidth": 2.8},
    "jaxfm, ALS": {"color": "#0b5cad", "linestyle": "--"},
    "jaxfm, SGD": {"color": "#0b5cad", "linestyle": ":"},
    "myFM": {"color": "#d55e00"},
    "SMURFF": {"color": "#e69f00"},
    "xLearn": {"color": "#009e73"},
    "cmfrec": {"color": "#777777"},
}


def picture(bench: Bench) -> Rows:
    """Test error against time on MovieLens-1M, rank 32.

    The runs are those of `ml-1m`, `sgd` and `als`, but cmfrec uses conjugate gradients, its faster solver.
    Scoring the test rows is not timed, except by SMURFF.
    """
    solvers = sweeps.ML_1M, sweeps.ML_1M_ALS, sweeps.ML_1M_SGD
    runs = {f"jaxfm, {type(solver).__name__}": shared.ml_1m_ours(bench, solver) for solver in solvers}
    runs["myFM"] = shared.ml_1m_myfm(bench)
    runs |= {name: shared.ml_1m_peer(bench, name) for name in ("SMURFF", "xLearn")}
    settings = shared.ML_1M_PEERS["cmfrec"] | {"use_cg": True}
    runs["cmfrec"] = bench.peer("cmfrec", split=shared.ml_1m(bench), rank=32, **settings)
    for name, run in runs.items():
        yield Row(name, f"{run['rmse'][-1]:.4f} in {duration(run['times'][-1])}")
    is_draft = bench.quick or CPU_TIME in os.environ
    path = Path(mkdtemp() if is_draft else CHECKOUT / "docs", FILE)
    draw(runs, path)
    yield Row("Written to", str(path) if is_draft else f"docs/{FILE}")


def draw(runs: dict[str, Result], path: Path) -> None:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    figure = Figure((7, 3.4), layout="constrained")
    axes, lowest = figure.subplots(), min(min(run["rmse"]) for run in runs.values())
    for name, run in runs.items():
        axes.plot(run["times"], run["rmse"], label=name, marker="o", markevery=[-1], ms=4, **STYLES[name])
    axes.set(xscale="log", xlabel=f"Seconds on {CORES} cores, jaxfm's compiling included")
    axes.set(ylim=(lowest - 0.004, lowest + 0.05), ylabel="Test RMSE")
    axes.set_title("MovieLens-1M, rank 32", loc="left")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="0.92")
    figure.legend(loc="outside right center", frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": FILE}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
