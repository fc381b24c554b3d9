"""libFM's model file: up to three sections of text, with no dimensions stored."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from jaxtyping import Float

from jaxfm.io.libfm import read_text
from jaxfm.io.mistakes import quoted

if TYPE_CHECKING:
    from jaxfm.models.fm import FMParams

HEADINGS = _BIAS, _LINEAR, _FACTORS = (
    "#global bias W0",
    "#unary interactions Wj",
    "#pairwise interactions Vj,f",
)
_LARGEST = float(np.finfo(np.float32).max)


def read_libfm_model(path: str | os.PathLike[str]) -> "FMParams":
    """Read a model that libFM saved, as NumPy arrays. A bias or linear weights that it lacks are zero.

    `jaxfm.from_params` makes a `Fitted` of it.
    """
    from jaxfm.models.fm import FMParams  # which imports JAX

    sections = _read_sections(Path(path))
    bias, linear, factors = (np.array(sections.get(name, []), np.float32) for name in HEADINGS)
    if _FACTORS not in sections or not (len(linear) or len(factors)):
        raise ValueError(f"{path}: not a whole libFM model, which has weights and the line {_FACTORS!r}")
    if _BIAS in sections and len(bias) != 1:
        raise ValueError(f"{path}: there are {len(bias):,} numbers for the bias")
    if _LINEAR not in sections:
        linear = np.zeros(len(factors), np.float32)
    if not len(factors):
        factors = np.zeros((len(linear), 0), np.float32)
    if len(linear) != len(factors):
        raise ValueError(
            f"{path}: {len(linear):,} features have linear weights, but {len(factors):,} factors"
        )
    return FMParams._make((np.array(bias.sum()), linear.ravel(), factors))


def write_libfm_model(
    params: "FMParams", path: str | os.PathLike[str], *, bias: bool = True, linear: bool = True
) -> None:
    """Write one set of parameters, such as `jaxfm.to_params(fitted)`, as libFM saves them.

    Args:
        bias, linear: False leaves that section out, as libFM expects where `-dim` has a 0.
    """
    Path(path).write_bytes(model_text(params, bias, linear).encode())


def model_text(params: "FMParams", bias: bool, linear: bool) -> str:
    if not (isinstance(params, tuple) and len(params) == 3):
        raise TypeError(f"params must be FMParams, such as to_params(fitted), not {type(params).__name__}.")
    w0, w, v = parts = [np.asarray(part, np.float32) for part in params]
    if w0.ndim or v.ndim != 2 or w.shape != v.shape[:1] or not all(np.isfinite(p).all() for p in parts):
        raise ValueError("A libFM model is one set of finite parameters, of shapes [], [n] and [n, rank].")
    if (w0 and not bias) or (w.any() and not linear):
        raise ValueError("A section that is left out of a libFM model must be all zeros.")
    sections = zip(HEADINGS, (w0.reshape(1, 1), w[:, None], v), (bias, linear, True), strict=True)
    return "".join(f"{heading}\n{_lines(table)}" for heading, table, is_wanted in sections if is_wanted)


def _lines(table: Float[np.ndarray, "lines numbers"]) -> str:
    line = " ".join(["%.9g"] * table.shape[1]) + "\n"
    return "".join(line % tuple(row.tolist()) for row in table)


def _read_sections(path: Path) -> dict[str, list[list[float]]]:
    sections: dict[str, list[list[float]]] = {}
    heading = ""
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if not (words := line.split()):
            continue
        if (text := " ".join(words)) in HEADINGS and text not in sections:
            heading = text
            sections[text] = []
            continue
        if not heading:
            raise ValueError(f"{path}, line {number}: {quoted(text)} is not a heading of a libFM model")
        rows = sections[heading]
        width = 1 if heading != _FACTORS else len(rows[0] if rows else words)
        try:
            rows.append(list(map(float, words)))
        except ValueError:
            rows.append([math.nan])
        if len(words) != width or not all(abs(value) <= _LARGEST for value in rows[-1]):
            wanted = f"{width:,} finite numbers" if width > 1 else "one finite number"
            raise ValueError(f"{path}, line {number}: {quoted(text)} is not {wanted}")
    return sections
