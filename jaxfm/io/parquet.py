"""Read Parquet, without trusting the sizes that it claims."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from jaxfm.io.limits import beyond_memory
from jaxfm.io.mistakes import Mistake


def parquet_tables(path: Path, rows: int | None) -> Iterator[pa.Table]:
    """Tables of this many rows, or for None the whole file as one."""
    with path.open("rb") as file:
        try:
            # Without a buffer, pyarrow reads a row group whole, and one may hold the entire file.
            parquet = pq.ParquetFile(
                file, buffer_size=2**16 if rows else 0, pre_buffer=False, page_checksum_verification=True
            )
            claimed = parquet.metadata.num_rows
            count = 0
            for table in _batches(parquet, rows) if rows and claimed else [_whole(parquet)]:
                table.validate(full=True)
                if repeated := [name for name, times in Counter(table.column_names).items() if times > 1]:
                    raise Mistake(f"it has the column {repeated[0]!r} more than once")
                count += len(table)
                # pandas stores the row numbers of a filtered frame under such a name.
                yield table.drop_columns([n for n in table.column_names if n.startswith("__index_level_")])
            if count != claimed:
                raise Mistake(f"it claims {claimed:,} rows, but has {count:,}")
        except (pa.ArrowException, OSError, ValueError) as error:
            raise Mistake(f"cannot be read as Parquet: {error}") from None


def _batches(parquet: pq.ParquetFile, rows: int) -> Iterator[pa.Table]:
    return (pa.Table.from_batches([batch]) for batch in parquet.iter_batches(rows, use_threads=False))


def _whole(parquet: pq.ParquetFile) -> pa.Table:
    about = parquet.metadata
    groups = [about.row_group(number) for number in range(about.num_row_groups)]
    cells = sum(group.column(at).num_values for group in groups for at in range(group.num_columns))
    # Repeated values take next to no room in the file, but about four bytes each in memory.
    size = max(4 * cells, 4 * about.num_rows, sum(group.total_byte_size for group in groups))
    if problem := beyond_memory(size):
        raise Mistake(f"by its own account it {problem}. Pass stream=True")
    return parquet.read()
