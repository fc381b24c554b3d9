"""Read CSV, TSV, Parquet, libsvm and libffm files. Nothing here imports JAX."""

from jaxfm.data.column_fields import ColumnFields
from jaxfm.io.formats import Stream, read
from jaxfm.io.libfm_model import read_libfm_model, write_libfm_model
from jaxfm.io.libsvm import Labelled
from jaxfm.io.prefetch import prefetched

__all__ = [
    "ColumnFields",
    "Labelled",
    "Stream",
    "prefetched",
    "read",
    "read_libfm_model",
    "write_libfm_model",
]
