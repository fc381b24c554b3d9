"""Run the tests and then the `device` section, on JAX's default device. Arguments go to pytest."""

import subprocess
import sys

from benchmarks.bench import CHECKOUT

STEPS = [
    ["-c", "import jax; print('Device:', jax.devices()[0].device_kind)"],
    ["-m", "pytest", *sys.argv[1:]],
    ["-m", "benchmarks", "--only", "device"],
]

if __name__ == "__main__":
    # Each step has a process of its own, as JAX keeps most of a card's memory until its process ends.
    statuses = [subprocess.run([sys.executable, *step], cwd=CHECKOUT).returncode for step in STEPS]
    sys.exit(any(statuses))
