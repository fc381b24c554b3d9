"""From a log of clicks to a list for each user and moment.

python examples/recommend.py [path/to/frappe.tsv.gz]    # without a path, the log is simulated
"""

import sys

import numpy as np
import pyarrow as pa

import jaxfm

rng = np.random.default_rng(0)
if len(sys.argv) > 1:
    log = jaxfm.io.read(sys.argv[1]).select(["user", "item", "daytime", "homework", "cost"])
else:
    user, hour = rng.integers(100, size=4000), rng.integers(2, size=4000)
    item = 20 * (user % 5) + 5 * hour + rng.integers(15, size=4000)
    daytime, cost = np.where(hour, "evening", "morning"), np.where(item % 4, "free", "paid")
    log = pa.table({"user": user, "item": item, "daytime": daytime, "cost": cost})

part = rng.integers(10, size=len(log))
train, validation, test = log.filter(part > 1), log.filter(part == 1), log.filter(part == 0)

# Every row is a click, so there is no target. The item determines its cost, which is looked up.
fitted = jaxfm.fit(train, task=jaxfm.Ranking(item="item"), categorical=["user"], validation=validation)
print(fitted)
print(f"test NDCG@10 {jaxfm.evaluate(fitted, test)['ndcg']:.3f}")

# For something new, leave out what each user has clicked at any time.
queries = test.drop_columns(["item", "cost"]).slice(0, 3)
items, _ = jaxfm.recommend(fitted, queries, k=5, exclude=train.select(["user", "item"]))
for query, own in zip(queries.to_pylist(), items.tolist(), strict=True):
    print(f"{query}: try {own}")
print("like item 3:", jaxfm.similar(fitted, "item", [3], k=5)[0][0].tolist())
