"""What the peers' jobs share."""

import os
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from benchmarks.machine import clock
from benchmarks.split import Split

os.environ.setdefault("USER", "benchmarks")  # xLearn aborts without it


def versions() -> dict[str, str]:
    pins = (Path(__file__).parents[2] / "peers.txt").read_text().split()
    return {name: version(name) for name in (pin.partition("==")[0] for pin in pins)}


def time_of(work: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    began = clock()
    work(*arguments, **options)
    return clock() - began


def id_codes(split: Split) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
    """Each column's ids numbered from 0, in training and test rows, and how many each column has."""
    columns = (np.concatenate([split.train[name], split.test[name]]) for name in split.train)
    codes = np.column_stack([pd.factorize(column, use_na_sentinel=False)[0] for column in columns])
    return codes[: len(split.y)], codes[len(split.y) :], tuple((codes.max(0) + 1).tolist())
