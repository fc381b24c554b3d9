"""Read CSV, TSV, Parquet and libsvm files. Nothing here imports JAX."""

from jaxfm.io.formats import read
from jaxfm.io.libfm_model import read_libfm_model, write_libfm_model
from jaxfm.io.libsvm import Labelled

__all__ = ["Labelled", "read", "read_libfm_model", "write_libfm_model"]
