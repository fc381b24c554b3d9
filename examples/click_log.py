"""Predict clicks from a raw log that need not fit in memory.

python examples/click_log.py [train.tsv test.tsv]

The files have Criteo's layout: no header, and on each line a label, 13 counts and 26 ids, between tabs.
Without files, a small log is simulated.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import jaxfm

COUNTS, IDS = [f"c{at}" for at in range(2, 15)], [f"c{at}" for at in range(15, 41)]


def simulate(path, n_rows):
    rng = np.random.default_rng(n_rows)
    counts, ids = rng.lognormal(2, 2, (n_rows, 13)).astype(int), rng.zipf(2, (n_rows, 26))
    logit = 0.5 * np.log1p(counts[:, 0]) + 2 * (ids[:, 0] % 2 == ids[:, 1] % 2) - 3.5
    cells = np.column_stack([logit > rng.logistic(size=n_rows), counts, ids]).astype(str)
    cells[:, 1:][rng.random((n_rows, 39)) < 0.05] = ""
    np.savetxt(path, cells, "%s", "\t")
    return path


with tempfile.TemporaryDirectory() as scratch:
    paths = sys.argv[1:] or [simulate(Path(scratch, f"{size}.tsv"), size) for size in (20_000, 4_000)]
    train, test = (jaxfm.io.read(path, header=False, text=IDS, stream=True) for path in paths)

    # Counts are heavy-tailed, so bin them. Most ids are too rare to learn from, so let those share a feature.
    columns = dict.fromkeys(COUNTS, jaxfm.Number(bins=16)) | dict.fromkeys(IDS, jaxfm.Id(min_count=10))

    # With no validation rows, a network holds out some of its own to know when to stop.
    fitted = jaxfm.fit(train, "c1", model=jaxfm.DeepFM(rank=8, hidden=(64, 32)), columns=columns)
    print(f"{fitted.encoder.n_features:,} features, best epoch {fitted.trace['best_step'][-1]}")
    figures = jaxfm.evaluate(fitted, test)
    print(f"test log loss {figures['log_loss']:.4f}, test AUC {figures['auc']:.4f}")
