"""Time and memory, with JAX's compiling told apart."""

import re
import resource
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax

from benchmarks.machine import clock


class Timed(NamedTuple):
    result: Any
    seconds: float
    compiling: float  # the part of `seconds` spent tracing, lowering and compiling
    compilations: int


def timed(work: Callable[[], Any]) -> Timed:
    spans: list[tuple[float, float, str]] = []

    def note(event: str, start: float, end: float, **details: Any) -> None:
        if event.startswith("/jax/core/compile/"):
            spans.append((start, end, event))

    jax.monitoring.register_event_time_span_listener(note)
    began, began_wall = clock(), time.perf_counter()
    result = jax.block_until_ready(work())
    seconds, wall = clock() - began, time.perf_counter() - began_wall
    jax.monitoring.unregister_event_time_span_listener(note)
    # Traces nest, so adding up their durations would count some twice.
    compiling = reached = 0.0
    for start, end, _ in sorted(spans):
        compiling += max(end - max(start, reached), 0)
        reached = max(reached, end)
    compilations = sum(event.endswith("backend_compile_duration") for *_, event in spans)
    # JAX reports wall time, so CPU time is shared out in proportion.
    return Timed(result, seconds, compiling * seconds / wall, compilations)


def peak_bytes() -> int:
    """This process's peak resident memory."""
    # On Linux, getrusage would start from the parent's peak.
    return _status("VmHWM") or resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def resident_bytes() -> int:
    """This process's resident memory now, or 0 where the system does not say."""
    return _status("VmRSS")


def _status(name: str) -> int:
    status = Path("/proc/self/status")
    return 1024 * int(re.findall(rf"{name}:\s*(\d+)", status.read_text())[0]) if status.exists() else 0
