"""The sections. Each yields the rows of one table, and its docstring is that table's heading and notes."""

from benchmarks.sections import accuracy, posterior, shapes, speed

REAL = {
    "ml-1m": speed.ml_1m,
    "frappe": speed.frappe,
    "ml-100k": speed.ml_100k,
    "sgd": speed.sgd,
    "als": speed.als,
    "defaults": accuracy.defaults,
    "noise": accuracy.noise,
    "coverage": posterior.coverage,
    "mixing": posterior.mixing,
    "chains": posterior.chains,
    "kernel": posterior.kernel,
}
SIMULATED = {
    "rare": posterior.rare,
    "predict": shapes.predict,
    "compile": shapes.compiling,
    "scaling": shapes.scaling,
    "ragged": shapes.ragged,
    "device": shapes.device,
}
SECTIONS = REAL | SIMULATED
