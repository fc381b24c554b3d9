"""Shapes that nothing was tuned on, each beside the peers that take it."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from benchmarks import simulated
from benchmarks.bench import Bench, Result
from benchmarks.split import Split, spread
from benchmarks.table import Row, Rows, duration, surviving
from jaxfm import ALS, FM, SGD, Gibbs

TEST_ROWS = 20_000
TOLERANCE = 1.005  # errors within this factor count as equal
SAMPLER_SECONDS = 15
SOLVERS = Gibbs(warmup=0, draws=15), ALS(sweeps=12), SGD()


class Shape(NamedTuple):
    name: str
    rank: int
    make: Callable[[Callable[[int], int]], Split]  # given `Bench.size`
    xlearn: tuple[float, float]  # its rate and penalty
    is_matrix: bool = False  # two ids and no pair twice, which SMURFF and cmfrec need


SHAPES = [
    Shape("50 dense numbers", 8, lambda size: simulated.dense(size(30_000), 50, TEST_ROWS), (0.3, 1e-4)),
    Shape("Bag of words", 8, lambda size: simulated.words(size(20_000), 10_000, TEST_ROWS), (0.2, 1e-2)),
    Shape(
        "One id in half the rows",
        16,
        lambda size: simulated.ids(size(500_000), (size(5000), 2000), TEST_ROWS, crowd=0.5),
        (0.1, 0.04),
    ),
    Shape(
        "A million ids, a row each",
        8,
        lambda size: simulated.ratings(size(1_000_000), (size(1_000_000), 1000), TEST_ROWS),
        (0.1, 0.04),
        True,
    ),
    Shape(
        "Rank 2",
        2,
        lambda size: simulated.ratings(size(1_000_000), (size(10_000), 3000), TEST_ROWS),
        (0.1, 0.04),
        True,
    ),
    Shape(
        "Rank 256",
        256,
        lambda size: simulated.ratings(size(50_000), (size(500), 500), TEST_ROWS),
        (0.1, 0.04),
        True,
    ),
]


def untuned(bench: Bench) -> Rows:
    """Shapes that nothing was tuned on.

    A fit's ratio is the peer's time over jaxfm's, to within 0.5% of the worse of their errors; then the same
    without compiling. The peer is the one with the lowest ratio, at its best pass on the test rows, and a
    sampler has as long as jaxfm took, up to 15 s. Prediction is per row and draw, and myFM's draws stand in
    for the intervals that it lacks.
    """
    for shape in SHAPES:
        solvers = [solver for solver in SOLVERS if bench.wants(_name(shape, solver))]
        split, point_peers = shape.make(bench.size) if solvers else None, {}
        for solver in solvers:
            yield from surviving(_name(shape, solver), _race(bench, shape, split, solver, point_peers))


def _name(shape: Shape, solver: Any) -> str:
    return f"{shape.name}, {type(solver).__name__}"


def _race(bench: Bench, shape: Shape, split: Split, solver: Any, point_peers: dict[str, Result]) -> Rows:
    """`point_peers` is filled on first use, as ALS and SGD meet the same ones."""
    is_sampler = isinstance(solver, Gibbs)
    ours = bench.fit(split, solver, model=FM(shape.rank), watched=True, levels=(0.9,) * is_sampler)
    if not is_sampler and not point_peers:
        point_peers |= _point_peers(bench, shape, split)
    limit = bench.limit(min(ours["seconds"], SAMPLER_SECONDS))
    peers = _samplers(bench, shape, split, limit) if is_sampler else point_peers
    rows = (_to_equal_error(_name(shape, solver), ours, *peer) for peer in peers.items())
    yield min(rows, key=lambda row: row.ratio)
    if is_sampler:
        few = split.only(spread(len(split.y), 1000))
        peer = 1 / bench.peer("myfm", split=few, rank=shape.rank, sweeps=11)["rate"]
        for work in ("predict", "interval"):
            each = ours[work] / ours["predict"] / ours["rate"]
            cells = f"{1e9 * each:.0f} ns ({peer / each:.2f}×)", f"myFM: {1e9 * peer:.0f} ns"
            yield Row(f"{shape.name}, {work}", *cells, "≥ 1×", each <= peer, peer / each)


def _samplers(bench: Bench, shape: Shape, split: Split, limit: float) -> dict[str, Result]:
    common = {"split": split, "rank": shape.rank, "limit": limit}
    peers = {"myFM": bench.peer("myfm_until", most=200, **common)}
    if shape.is_matrix:
        peers["SMURFF"] = bench.peer("smurff", sweeps=60, precision=1, **common)
    return peers


def _point_peers(bench: Bench, shape: Shape, split: Split) -> dict[str, Result]:
    common, (rate, penalty) = {"split": split, "rank": shape.rank}, shape.xlearn
    peers = {"xLearn": bench.peer("xlearn", epochs=10, rate=rate, penalty=penalty, **common)}
    if shape.is_matrix:
        peers["cmfrec"] = bench.peer("cmfrec", counts=(2, 4, 10), penalty=10.0, use_cg=True, **common)
    return peers


def _to_equal_error(measure: str, ours: Result, name: str, peer: Result) -> Row:
    error, peer_error = ours["rmse"][-1], np.nanmin(peer["rmse"])
    goal = TOLERANCE * max(error, peer_error)
    seconds, peer_seconds = (run["times"][np.argmax(np.array(run["rmse"]) <= goal)] for run in (ours, peer))
    ratio = peer_seconds / seconds
    warm_ratio = peer_seconds / max(seconds - ours["compiling"], ours["step"])
    return Row(
        measure,
        f"{error:.3f} in {duration(ours['seconds'])}, {duration(ours['compiling'])} compiling, "
        f"{duration(ours['step'])} a pass ({ratio:.2f}×; {warm_ratio:.2f}×)",
        f"{name}: {peer_error:.3f}, {duration(peer['step'])} a pass",
        "≥ 1×",
        bool(ratio >= 1 and error <= TOLERANCE * peer_error),
        ratio,
    )
