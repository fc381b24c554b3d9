"""Top-10 lists."""

from functools import partial
from typing import Any

import numpy as np

import jaxfm
from benchmarks.jobs.meters import peak_bytes, resident_bytes, timed
from benchmarks.jobs.ours.inputs import as_input, fitter
from benchmarks.split import Split


def rank(split: Split, twice: bool = False, **options: Any) -> dict[str, Any]:
    """Fit a ranking, cold, and list items for the test queries: "unseen" ones, and from "all"."""
    work = fitter(split, task=jaxfm.Ranking(item="item"), **options)
    fitted, seconds, *_ = timed(work)
    found = {"seconds": seconds, "solver": fitted.solver.describe()}
    lists = partial(jaxfm.recommend, fitted, as_input(split.test))
    unseen = partial(lists, exclude=as_input({name: split.train[name] for name in ("user", "item")}))
    found |= {"all": lists()[0], "unseen": unseen()[0]}
    if twice:
        found["second_fit"] = timed(work).seconds
        found["listing"] = min(timed(unseen).seconds for _ in range(3))
    return found


def catalogue(users: int, items: int, rank: int, queries: int, calls: int) -> dict[str, float]:
    """The median time of listing for `queries` users of a random model, and the memory that it adds."""
    table = {name: np.arange(max(users, items)) % size for name, size in (("user", users), ("item", items))}
    encoder = jaxfm.encoder(table, categorical=list(table))
    weights = np.random.default_rng(0).standard_normal((encoder.n_features, 1 + rank), "f4")
    fitted = jaxfm.from_params(jaxfm.FMParams(np.float32(0), weights[:, 0], weights[:, 1:]), encoder)
    before = resident_bytes()
    batches = ({"user": (call + np.arange(queries)) % users} for call in range(calls))
    times = [timed(partial(jaxfm.recommend, fitted, batch, item="item")).seconds for batch in batches]
    return {"seconds": float(np.median(times)), "peak_gb": (peak_bytes() - before) / 1e9}
