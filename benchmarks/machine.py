"""What the figures were measured on."""

import os
import platform
import re
import time
from importlib.metadata import version
from pathlib import Path

CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
CPU_TIME = "JAXFM_BENCHMARK_CPU_TIME"  # set for the jobs by --cpu-time
clock = time.process_time if os.environ.get(CPU_TIME) else time.perf_counter


def describe() -> str:
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 1e9
    packages = ("jax", "numpyro", "optax", "numpy")
    return (
        f"{names[0] if names else platform.machine()}, {CORES} cores, {memory:.0f} GB, {platform.system()}. "
        f"Python {platform.python_version()}, {', '.join(f'{name} {version(name)}' for name in packages)}."
    )
