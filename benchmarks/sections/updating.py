"""Cold start and `update`."""

from dataclasses import replace

import numpy as np
from sklearn.metrics import roc_auc_score

from benchmarks import datasets, sweeps
from benchmarks.bench import Bench
from benchmarks.figures import rmse
from benchmarks.split import turns
from benchmarks.table import Row, Rows, at_least, at_most, under
from jaxfm import FM, Gibbs

SINGLES = 20


def newcomers(bench: Bench) -> Rows:
    """A tenth of MovieLens-1M's users held out whole, rank 32.

    The model has side tables and no history. Each newcomer then gives 20 random ratings, and every figure is
    on their other ones. One user's time is the median of 20, once warm.
    """
    split = bench.load(datasets.ml_1m_newcomers)
    users, options = split.train["user"], {"model": FM(32), "solver": bench.solver(sweeps.NEWCOMERS)}
    stage = np.isin(users, split.test["user"]) * (1 + turns(users) * 4 // datasets.GIVEN)
    ours = bench.ours("updated", split=split, stage=stage, level=0.9, singles=SINGLES, **options)
    plain = bench.fit(replace(split.only(stage == 0), sides={}), levels=(0.9,), **options)
    without, refit = rmse(split, plain), rmse(split, bench.fit(split, **options))
    before, once, staged = (rmse(split, ours, part) for part in ("before", "at once", "in stages"))
    yield at_most("No ratings, RMSE", before, without, f"without side tables: {without:.4f}")
    share, against = ours["coverage"], f"without side tables: {plain['coverage 0.9']:.1%}"
    yield Row(
        "No ratings, 90% intervals", f"{share:.1%}", against, "within 3 points", abs(share - 0.9) <= 0.03
    )
    yield at_most("20 ratings in one update, RMSE", once, refit + 0.01, f"a refit: {refit:.4f}")
    yield at_most("The same in four updates, RMSE", staged, once + 0.005, f"one update: {once:.4f}")
    yield under(f"One user's update, {options['solver'].draws} draws", ours["one user"], 0.05)

    split, solver = bench.load(datasets.ml_100k_described), bench.solver(Gibbs())
    users = split.train["user"]
    is_new = users % 10 == 0
    kept = ~is_new | (turns(users) < datasets.GIVEN)
    ours = bench.ours(
        "updated",
        split=split.only(kept),
        stage=1 * is_new[kept],
        singles=SINGLES,
        model=FM(32),
        solver=solver,
    )
    yield under(f"The same on MovieLens-100K, {solver.draws} draws", ours["one user"], 0.05)


def refit(bench: Bench) -> Rows:
    """When to refit: test RMSE on MovieLens-100K u1, rank 10.

    A random share of the training rows is left out of the fit, and comes by one `update`.
    """
    split = bench.load(datasets.ml_100k)
    options = {"model": FM(10), "solver": bench.solver(sweeps.REFIT)}
    full, place = rmse(split, bench.fit(split, **options)), np.random.default_rng(0).permutation(len(split.y))
    for share in (0.05, 0.1, 0.25, 0.5):
        ours = bench.ours("updated", split=split, stage=1 * (place >= (1 - share) * len(place)), **options)
        against = f"a full fit: {full:.4f}; no update: {rmse(split, ours, 'before'):.4f}"
        yield Row(f"{share:.0%} by `update`", f"{rmse(split, ours, 'at once'):.4f}", against)


def students(bench: Bench) -> Rows:
    """ASSISTments' new students, predicting each answer and then updating.

    A round predicts the next answer of every student, and then takes those answers in. Both figures are on
    the answers that were reached within the time limit.
    """
    split, limit = bench.load(datasets.assistments), bench.limit(sweeps.STUDENTS_SECONDS)
    ours = bench.ours("online", split=split, by="user_id", limit=limit, solver=bench.solver(sweeps.STUDENTS))
    reached = ~np.isnan(ours["prediction"])
    before, after = (
        roc_auc_score(split.y_test[reached], ours[part][reached]) for part in ("before", "prediction")
    )
    measure = f"AUC, {reached.sum():,} of {len(reached):,} answers in {ours['rounds']} rounds"
    yield at_least(measure, after, before + 0.03, f"without updates: {before:.4f}")
