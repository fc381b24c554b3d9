"""A target column, and how it maps to the standardised units that solvers work in."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jaxtyping import Float, Int

from jaxfm.data.arrow import cell_text, gaps, to_numpy
from jaxfm.data.cells import decoded
from jaxfm.data.errors import RowError
from jaxfm.data.table import as_vector, is_ordered, listing


@dataclass(frozen=True)
class Target:
    """A prediction is `shift + scale × (the task's mean)`, in float64.

    Attributes:
        labels: a classification's labels, in order.
        levels: the bounds that a regression is clipped to, or each ordinal label's value.
        strength: that of a ranking's typical choice.
    """

    shift: float = 0.0
    scale: float = 1.0
    labels: tuple[Any, ...] | None = None
    levels: tuple[float, ...] = ()
    strength: float = 1.0

    def restore(self, standardised: Float[np.ndarray, "..."]) -> Float[np.ndarray, "..."]:
        """Values in the target's units. Those at a level become exactly that level, despite float32."""
        values = self.shift + self.scale * standardised.astype(np.float64)
        for level, rounded in zip(self.levels, self.standard_levels(), strict=True):
            values[standardised == rounded] = level
        return values

    def standard_levels(self) -> Float[np.ndarray, " levels"]:
        return np.clip((np.array(self.levels) - self.shift) / self.scale, -1e38, 1e38).astype(np.float32)


def read_target(y: Any, n_rows: int) -> pa.Array:
    """`y` as an Arrow array with one usable value for each row."""
    vector = as_vector(y)
    if len(vector) != n_rows:
        raise ValueError(f"X has {n_rows:,} rows but y has {len(vector):,} values.")
    if vector.null_count:
        raise RowError(
            "The target is missing in",
            gaps(vector).argmax(),
            " (counting from 0). Drop those rows or fill them in.",
            f"{vector.null_count:,} of {n_rows:,} rows, first in ",
        )
    values = decoded(vector)
    if pa.types.is_floating(values.type) and (infinite := np.isinf(to_numpy(values))).any():
        raise RowError("The target is infinite in", infinite.argmax(), " (counting from 0).")
    return vector


def is_numeric(y: pa.Array) -> bool:
    kinds = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean
    return any(is_kind(y.type.value_type if is_ordered(y) else y.type) for is_kind in kinds)


def numbers(y: pa.Array) -> Float[np.ndarray, " rows"]:
    y = decoded(y)
    if len(y) and not is_numeric(y):
        raise ValueError(
            f"The target holds {listing(distinct(y), most=5)}, but a regression needs numbers and a binary "
            "task exactly two labels. For ordered labels pass task=Ordinal(labels=[...])."
        )
    return to_numpy(y.cast(pa.float64(), safe=False))


def distinct(y: pa.Array) -> list[Any]:
    """The values that occur, in sort order."""
    if is_ordered(y):
        return y.dictionary.take(pc.unique(y.indices).sort()).to_pylist()
    return sorted(pc.unique(y).to_pylist())


def label_codes(y: pa.Array, labels: tuple[Any, ...]) -> Int[np.ndarray, " rows"]:
    """Each row's position in `labels`. As with ids, 1, 1.0 and "1" are one label."""
    known = {cell_text(label): code for code, label in enumerate(labels)}
    known_values = {label: code for code, label in enumerate(labels)}
    encoded = decoded(y).dictionary_encode()
    found = encoded.dictionary.to_pylist()
    codes = np.array([known_values.get(label, known.get(cell_text(label), -1)) for label in found], np.int32)
    codes = codes[to_numpy(encoded.indices)]
    if (codes < 0).any():
        row = int(codes.argmin())
        raise ValueError(
            f"The target is {y[row].as_py()!r} in row {row}, but the labels are {listing(labels)}."
        )
    return codes


def refuse_one_label(labels: tuple[Any, ...], advice: str = "") -> None:
    if len(labels) < 2:
        raise ValueError(
            f"The target has only one label, {labels[0]!r}, from row 0 on, so there is nothing to tell "
            f"apart. {advice}".strip()
        )
