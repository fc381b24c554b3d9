"""A fixed penalty that tells the bias, the linear weights and the factors apart."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real

import numpy as np

ByField = float | Sequence[float] | Mapping[Hashable, float]


@dataclass(frozen=True)
class L2:
    """A value for `l2=`: the penalty is bias · w₀² + Σ linear · w² + Σ factors · |v|².

    Attributes:
        linear, factors: each one number, or a list or dict with one for each field.
        per_row: count a feature's penalty once for each row that holds it, and the bias's for every row.
    """

    bias: float = 0.0
    linear: ByField = 0.0
    factors: ByField = 0.0
    per_row: bool = False

    def __post_init__(self) -> None:
        if not (isinstance(self.bias, Real) and all(map(is_penalty, (self.bias, self.linear, self.factors)))):
            raise ValueError(f"L2 takes numbers from 0, and only one for the bias, not {self!r}.")


def is_penalty(l2: object) -> bool:
    values = np.ravel(np.array(list(l2.values()) if isinstance(l2, Mapping) else l2, object))
    return all(isinstance(value, Real) and 0 <= float(value) < 1e30 for value in values)
