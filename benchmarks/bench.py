"""What a section calls to get data and to run jobs, each in a fresh process."""

import math
import os
import pickle
import re
import subprocess
import sys
import time
import venv
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.machine import CPU_TIME
from benchmarks.split import Split
from jaxfm import ALS, SGD, Gibbs

CHECKOUT = Path(__file__).parent.parent
JOB_SECONDS = 900
NO_CACHE = {"JAX_ENABLE_COMPILATION_CACHE": "false"}
QUICK_ROWS = 10_000
QUICK_STEPS = {Gibbs: {"warmup": 1, "draws": 10}, ALS: {"sweeps": 3}, SGD: {"epochs": 3}}

Result = dict[str, Any]


@dataclass(eq=False)
class Bench:
    """`quick` cuts rows and sweeps down to what shows that a job runs. `log` gets every job's raw figures."""

    data: Path | None
    peers: Path | None
    quick: bool
    scale: float = 1
    match: str = ""
    log: list[Result] = field(default_factory=list)

    def load(self, dataset: Callable[..., Split], **options: Any) -> Split:
        split = dataset(self.data, **options)
        return split.thinned(QUICK_ROWS) if self.quick else split

    def size(self, full: int) -> int:
        """A number of simulated rows or features."""
        return max(round(full * self.scale / (100 if self.quick else 1)), 1)

    def wants(self, case: str) -> bool:
        return bool(re.search(self.match, case))

    def steps(self, full: int) -> int:
        """A number of sweeps or seconds."""
        return min(full, 15) if self.quick else full

    def limit(self, seconds: float | None) -> float:
        """A time limit, where None is none."""
        return 2 if self.quick else seconds or math.inf

    def solver(self, full: Any) -> Any:
        return replace(full, **QUICK_STEPS[type(full)]) if self.quick else full

    def fit(self, split: Split, solver: Any = None, **arguments: Any) -> Result:
        """Time `jaxfm.fit`, by default with its default solver."""
        return self.ours("fit", split=split, solver=self.solver(solver or Gibbs()), **arguments)

    def ours(self, job: str, on_cpu: bool = True, **arguments: Any) -> Result:
        settings = ({} if self.quick else NO_CACHE) | ({"JAX_PLATFORMS": "cpu"} if on_cpu else {})
        return self._run(Path(sys.executable), "ours", job, arguments, settings)

    def peer(self, job: str, **arguments: Any) -> Result:
        # The peers thread their own loops, and BLAS's threads inside those would compete for the cores.
        return self._run(self._peers_python, "peers", job, arguments, {"OPENBLAS_NUM_THREADS": "1"})

    def command(self, arguments: list[Any], folder: Path, settings: dict[str, str]) -> float:
        """The seconds of `jaxfm` as a whole process. `settings` choose its compilation cache."""
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("JAX_")}
        clock = _children_seconds if CPU_TIME in os.environ else time.perf_counter
        began = clock()
        subprocess.run(
            [sys.executable, "-m", "jaxfm", *arguments],
            cwd=folder,
            env=inherited | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": str(CHECKOUT)} | settings,
            stdout=subprocess.DEVNULL,
            timeout=JOB_SECONDS,
            check=True,
        )
        return clock() - began

    @cached_property
    def _peers_python(self) -> Path:
        if self.peers:
            # Resolving the link would leave its virtual environment.
            return self.peers.absolute()
        folder, pins = CHECKOUT / ".venv-peers", CHECKOUT / "benchmarks/peers.txt"
        python, installed = folder / "bin/python", folder / pins.name
        if not installed.exists() or installed.read_text() != pins.read_text():
            print(f"Building the peers in {folder}, which takes some minutes.", file=sys.stderr)
            venv.create(folder, with_pip=True, symlinks=True)
            subprocess.run([python, "-m", "pip", "install", "-r", pins], check=True, stdout=sys.stderr)
            installed.write_text(pins.read_text())
        return python

    def _run(self, python: Path, side: str, job: str, arguments: Result, settings: dict[str, str]) -> Result:
        with TemporaryDirectory() as folder:
            file = Path(folder, "job")
            file.write_bytes(pickle.dumps(arguments))
            done = subprocess.run(
                [python, "-m", "benchmarks.jobs", side, job, file],
                cwd=CHECKOUT,
                env=os.environ | settings,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                timeout=JOB_SECONDS,
            )
            if done.returncode:
                raise RuntimeError(
                    f"{side}.{job} ended with status {done.returncode}:\n{done.stdout[-3000:]}"
                )
            result = pickle.loads(file.read_bytes())
        given = {
            name: repr(value) for name, value in arguments.items() if name not in ("split", "stage", "cases")
        }
        figures = {name: value for name, value in result.items() if not getattr(value, "ndim", 0)}
        self.log.append({"job": f"{side}.{job}", "given": given, "figures": figures})
        return result


def _children_seconds() -> float:
    return os.times().children_user + os.times().children_system
