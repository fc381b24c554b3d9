"""Run one job: `python -m benchmarks.jobs MODULE FUNCTION FILE`. FILE holds its arguments, then result."""

import pickle
import sys
from importlib import import_module
from pathlib import Path

module, function, file = sys.argv[1:]
job = getattr(import_module(f"benchmarks.jobs.{module}"), function)
Path(file).write_bytes(pickle.dumps(job(**pickle.loads(Path(file).read_bytes()))))
