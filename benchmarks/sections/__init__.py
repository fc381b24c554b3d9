"""The sections. Each yields the rows of one table, and its docstring is that table's heading and notes."""

from benchmarks.sections import accuracy, clicks, files, posterior, ranking, shapes, side, speed, updating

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
    "everything": side.everything,
    "history": side.history,
    "noise-columns": side.noise_columns,
    "newcomers": updating.newcomers,
    "refit": updating.refit,
    "students": updating.students,
    "implicit": ranking.implicit,
    "lightfm": ranking.lightfm,
    "context": ranking.context,
    "frappe-log": ranking.frappe_log,
    "frappe-models": clicks.frappe_models,
    "frappe-torch": clicks.frappe_torch,
    "criteo": clicks.criteo,
}
SIMULATED = {
    "rare": posterior.rare,
    "predict": shapes.predict,
    "compile": shapes.compiling,
    "scaling": shapes.scaling,
    "ragged": shapes.ragged,
    "device": shapes.device,
    "attributes": side.attributes,
    "catalogue": ranking.catalogue,
    "deep-speed": clicks.deep_speed,
    "clicks": files.clicks,
    "clicks-ffm": files.clicks_ffm,
    "reading": files.reading,
    "streaming": files.streaming,
}
SECTIONS = REAL | SIMULATED
