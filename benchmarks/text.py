"""One-hot rows as libsvm and libffm files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.split import Split

CHUNK = 100_000


@contextmanager
def written(split: Split, suffix: str, copies: int = 1) -> Iterator[dict[str, Path]]:
    """Temporary files of a split's parts. The suffix is "libsvm" or "ffm"; `copies` repeats every row."""
    prefixes = [f"{field}:" * (suffix == "ffm") for field in range(len(split.groups))]
    entries = pa.array([f"{prefixes[field]}{at}:1" for at, field in enumerate(split.fields.tolist())])
    parts = {"train": (split.train, split.y), "test": (split.test, split.y_test)}
    parts |= {"validation": split.validation} if split.validation else {}
    with TemporaryDirectory() as folder:
        paths = {part: Path(folder, f"{part}.{suffix}") for part in parts}
        for part, (X, y) in parts.items():
            index, chunks = X.indices.reshape(len(y), -1), []
            for rows in (slice(first, first + CHUNK) for first in range(0, len(y), CHUNK)):
                cells = pa.array(np.where(y[rows], "1", "0")), *map(entries.take, index[rows].T)
                chunks.append("\n".join(pc.binary_join_element_wise(*cells, " ").to_pylist()) + "\n")
            with paths[part].open("w") as file:
                file.writelines(chunks * copies)
        yield paths
