"""The padded form of sparse rows, which the pure core works on."""

from typing import NamedTuple

from jaxtyping import Array, Float, Int


class Rows(NamedTuple):
    """Feature numbers and their values. An entry whose value is 0 is padding."""

    index: Int[Array, "*rows width"]
    value: Float[Array, "*rows width"]
