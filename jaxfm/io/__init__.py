"""Read CSV, TSV, Parquet and libsvm files. Nothing here imports JAX."""

from jaxfm.io.formats import read
from jaxfm.io.libsvm import Labelled

__all__ = ["Labelled", "read"]
