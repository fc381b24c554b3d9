"""The leading components of a sparse matrix, in time and memory that follow non-zeros + rows × components."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float
from scipy.sparse import csr_array

COMPONENTS = 256
_SPARE, _ROUNDS = 16, 2  # of the randomised search (Halko, Martinsson and Tropp 2011)
_CHUNK = 2**15


class Basis(NamedTuple):
    """Components are centred, uncorrelated, and scaled so that a row's have a mean squared length of 1."""

    projection: Float[np.ndarray, "columns components"]
    centre: Float[np.ndarray, " components"]

    def apply(self, matrix: csr_array) -> Float[np.ndarray, "rows components"]:
        components = matrix @ self.projection
        components -= self.centre
        return components


def no_basis(width: int) -> Basis:
    """One component, which is always 0."""
    return Basis(np.zeros((width, 1), np.float32), np.zeros(1, np.float32))


def fit_basis(matrix: csr_array) -> Basis:
    n_rows, width = matrix.shape
    if not matrix.nnz:
        return no_basis(width)
    # Unscaled columns may be huge, and their squares must fit in float32.
    unit = np.abs(matrix.data).max()
    matrix = matrix / unit
    mean = (matrix.T @ np.full(n_rows, 1 / n_rows)).astype(np.float32)
    chunks = [matrix[first : first + _CHUNK] for first in range(0, n_rows, _CHUNK)]

    def times_covariance(vectors: Float[np.ndarray, "columns n"]) -> Float[np.ndarray, "columns n"]:
        basis = Basis(vectors, mean @ vectors)
        total = np.zeros_like(vectors)
        for chunk in chunks:
            components = basis.apply(chunk)
            total += chunk.T @ components
            total -= np.outer(mean, components.sum(0))
        return total / n_rows

    if width <= 2 * COMPONENTS:
        search = np.eye(width, dtype=np.float32)
    else:
        search = np.random.default_rng(0).standard_normal((width, COMPONENTS + _SPARE), np.float32)
        for _ in range(_ROUNDS):
            search = _orthonormal(times_covariance(search))
    variances, directions = np.linalg.eigh((search.T @ times_covariance(search)).astype(np.float64))
    order = np.argsort(-variances)[:COMPONENTS]
    order = order[variances[order] > max(1e-5 * variances.max(initial=0), 1e-10)]
    if not len(order):
        return no_basis(width)
    projection = search @ (directions[:, order] / np.sqrt(variances[order].sum())).astype(np.float32)
    return Basis(projection / unit, mean @ projection)


def _orthonormal(vectors: Float[np.ndarray, "columns n"]) -> Float[np.ndarray, "columns rank"]:
    """By way of their Gram matrix, which for tall matrices is several times faster than QR."""
    exact = vectors.astype(np.float64)
    squares, directions = np.linalg.eigh(exact.T @ exact)
    kept = squares > 1e-11 * squares.max(initial=0)
    return (exact @ (directions[:, kept] / np.sqrt(squares[kept]))).astype(np.float32)
