"""What the peers' jobs share."""

import os
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.split import Split

os.environ.setdefault("USER", "benchmarks")  # xLearn aborts without it


def versions() -> dict[str, str]:
    pins = (Path(__file__).parents[2] / "peers.txt").read_text().split()
    return {name: version(name) for name in (pin.partition("==")[0] for pin in pins)}


def time_of(work: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    began = time.perf_counter()
    work(*arguments, **options)
    return time.perf_counter() - began


def step_time(run: Callable[[int], Any], steps: int) -> float:
    """The time of one step, without loading: the difference of a long run and a short one, at their best."""
    short, long = (min(time_of(run, count) for _ in range(3)) for count in (1, steps))
    return (long - short) / (steps - 1)


def id_codes(split: Split) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
    """Each column's ids numbered from 0, in training and test rows, and how many each column has."""
    columns = (np.concatenate([split.train[name], split.test[name]]) for name in split.train)
    codes = np.column_stack([pd.factorize(column, use_na_sentinel=False)[0] for column in columns])
    return codes[: len(split.y)], codes[len(split.y) :], tuple((codes.max(0) + 1).tolist())
