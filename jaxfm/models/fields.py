"""What the field-aware models share: each feature's field, and sums by field."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

# The field of each entry of a row, or None if the row has one entry for each field, in order.
EntryFields = Int[Array, "*rows width"] | None


@jax.tree_util.register_static
class Fields:
    """The field of each feature. In a pytree it is structure and no leaf, so gradients pass it by."""

    def __init__(self, numbers: Int[ArrayLike, " features"] | None, n_features: int) -> None:
        if numbers is None or isinstance(numbers, jax.core.Tracer):
            raise ValueError("This model needs fields, such as encoder.fields, and they must not be traced.")
        given = np.asarray(numbers)
        if given.shape != (n_features,) or given.dtype.kind not in "iu" or given.min() < 0:
            raise ValueError(f"fields must hold a field number from 0 for each of the {n_features} features.")
        self.numbers, self.count = given.astype(np.int32), int(given.max()) + 1
        self.numbers.flags.writeable = False
        self._hash = zlib.crc32(self.numbers.data)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: Any) -> bool:
        return self is other or (isinstance(other, Fields) and np.array_equal(self.numbers, other.numbers))

    def __repr__(self) -> str:
        return f"Fields({len(self.numbers):,} features in {self.count:,} fields)"


def with_fields(params: Any, fields: Fields | None) -> Any:
    return params if fields is None else params._replace(fields=fields)


def without_vocabulary(params: Any) -> Any:
    """For code that reads only the count of fields, and so need not compile again for other features."""
    fields = getattr(params, "fields", None)
    return with_fields(params, fields and Fields(np.arange(fields.count), fields.count))


def by_field(
    vectors: Float[Array, "rows width size"], field: EntryFields, count: int
) -> Float[Array, "rows fields size"]:
    """Sum each row's vectors by their field. A field without entries gets zeros."""
    if field is None:
        return vectors
    sums = jnp.zeros((len(vectors), count, vectors.shape[-1]), vectors.dtype)
    return sums.at[jnp.arange(len(vectors))[:, None], field].add(vectors, mode="promise_in_bounds")
