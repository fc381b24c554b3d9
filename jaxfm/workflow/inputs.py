"""Users' rows, targets, weights and keys, checked on the host before anything is compiled."""

from collections.abc import Hashable, Iterable
from numbers import Integral
from typing import Any

import jax
import numpy as np
import pyarrow as pa
from jaxtyping import Float, PRNGKeyArray
from scipy.sparse import csr_array

from jaxfm.data.arrow import from_numpy, to_numpy
from jaxfm.data.encoder import design
from jaxfm.data.errors import RowError
from jaxfm.data.table import as_vector, column_names, is_table, n_rows, split_target, take_rows
from jaxfm.io import Labelled
from jaxfm.io.libsvm import stacked_rows
from jaxfm.tasks.target import is_numeric, read_target
from jaxfm.workflow.fitted import Fitted


def is_stream(X: Any) -> bool:
    """Whether X is chunks of rows, and not rows. An iterator is left unread."""
    if isinstance(X, list | tuple):
        return bool(X) and (isinstance(X[0], Labelled) or (is_table(X[0]) and not isinstance(X, Labelled)))
    is_rows = is_table(X) or hasattr(X, "shape") or isinstance(X, str | bytes)
    return isinstance(X, Iterable) and not is_rows


def separate(X: Any, y: Any) -> tuple[Any, pa.Array, Hashable | None]:
    """The rows, the target, and the target's name if `y` named a column."""
    name = None
    if isinstance(X, Labelled):
        X, y = X.X, X.y if y is None else y
    if y is None:
        raise ValueError("There is no target: pass y, as values or as the name of a column.")
    if isinstance(y, str) or (isinstance(y, Integral) and is_table(X)):
        name = y if isinstance(y, str) else int(y)
        X, y = split_target(X, name)
    return X, read_target(y, n_rows(X)), name


def counted_rows(X: Any, y: Any, weights: Any) -> tuple[Any, pa.Array, Hashable, Float[np.ndarray, " rows"]]:
    """The rows, target, target's name and weights, without the rows of weight 0."""
    if isinstance(weights, str):
        X, weights = split_target(X, weights, "weights")
    X, target, name = separate(X, y)
    if weights is None or not len(target):
        return X, target, name, np.ones(len(target))
    weight = read_weights(weights, len(target))
    if not weight.all():
        counted = np.flatnonzero(weight)
        X = take_rows(X, counted)
        target = target.take(from_numpy(counted))
        weight = weight[counted]
    return X, target, name, weight


def or_target(fitted: Fitted, X: Any, y: Any) -> Any:
    """`y`, or else the name of the fit's target column, which a table of choices may lack."""
    if y is not None or not is_table(X):
        return y
    is_optional = getattr(fitted.task, "item", None) is not None
    return None if is_optional and str(fitted.target) not in map(str, column_names(X)) else fitted.target


def labelled_rows(fitted: Fitted, X: Any, y: Any) -> tuple[csr_array, Float[np.ndarray, " rows"]]:
    """The design matrix and encoded target of rows to be judged."""
    matrices, targets = [], []
    for chunk in X if is_stream(X) else [X]:
        rows, target, _ = separate(chunk, or_target(fitted, chunk, y))
        matrices.append(design(fitted.encoder, rows))
        targets.append(fitted.task.encode(target, fitted.units))
    if not sum(map(len, targets)):
        raise ValueError("There are no rows to evaluate.")
    return stacked_rows(matrices, matrices[0].shape[1]), np.concatenate(targets)


def read_weights(weights: Any, count: int) -> Float[np.ndarray, " rows"]:
    vector = as_vector(weights)
    if len(vector) != count or not is_numeric(vector):
        raise ValueError(
            f"weights must be {count:,} numbers, one for each row, not {len(vector):,} of {vector.type}."
        )
    values = to_numpy(vector.cast(pa.float64(), safe=False), np.nan)
    if (wrong := ~((values == 0) | ((values >= 1e-20) & (values <= 1e20)))).any():
        raise RowError(
            "weights must be 0 or from 1e-20 to 1e20, but", wrong.argmax(), f" has {values[wrong][0]}."
        )
    return values


def read_key(key: Any) -> PRNGKeyArray:
    """A typed key from a seed, a typed key or a raw one."""
    if isinstance(key, Integral) and 0 <= int(key) < 2**64:
        key = np.array(divmod(int(key), 2**32), np.uint32)
    if (
        isinstance(key, jax.Array)
        and jax.dtypes.issubdtype(key.dtype, jax.dtypes.prng_key)
        and key.shape == ()
    ):
        return key
    if getattr(key, "dtype", None) == np.uint32 and key.shape == (2,):
        return jax.random.wrap_key_data(key, impl="threefry2x32")
    raise ValueError(f"key must be one JAX key or a whole number from 0, not {key!r}.")


def read_rng(key: Any, *numbers: int) -> np.random.Generator:
    """For random numbers on the host."""
    return np.random.default_rng([*np.asarray(jax.random.key_data(read_key(key))).tolist(), *numbers])


def read_count(k: Any) -> int:
    if isinstance(k, bool) or not isinstance(k, Integral) or int(k) < 1:
        raise ValueError(f"k must be a whole number of at least 1, not {k!r}.")
    return int(k)
