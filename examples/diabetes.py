"""Classify the Pima diabetes data with every solver, then with a textbook's settings.

python examples/diabetes.py path/to/diabetes.csv
"""

import sys

import numpy as np
import optax

import jaxfm

table = jaxfm.io.read(sys.argv[1])
y = table["Outcome"].to_numpy()
X = np.column_stack([column.to_numpy() for column in table.drop_columns("Outcome").columns])
test = np.arange(len(y)) % 5 == 0
train = ~test


def report(name: str, fitted: jaxfm.Fitted, X: np.ndarray) -> None:
    seen, unseen = (jaxfm.evaluate(fitted, X[rows], y[rows]) for rows in (train, test))
    print(f"{name}: train accuracy {seen['accuracy']:.3f}, test accuracy {unseen['accuracy']:.3f}")


# `fit` scales the raw columns, sees two labels, and learns how much to regularise.
for solver in (jaxfm.Gibbs(), jaxfm.ALS(), jaxfm.SGD(), jaxfm.NUTS()):
    report(type(solver).__name__, jaxfm.fit(X[train], y[train], model=jaxfm.FM(rank=4), solver=solver), X)

# The textbook: min-max scaling, and plain SGD on one row at a time with no penalty.
low, high = X[train].min(axis=0), X[train].max(axis=0)
scaled = (X - low) / (high - low)
textbook = jaxfm.fit(
    scaled[train],
    y[train],
    columns=jaxfm.Number(scale=False),
    model=jaxfm.FM(rank=20),
    solver=jaxfm.SGD(optax.sgd(0.1), batch_size=1, epochs=10, l2=0),
    callback=lambda figures: print(f"epoch {figures['step']}: loss {figures['loss']:.4f}"),
    progress=False,
)
report("Textbook", textbook, scaled)
