"""Read the files that the flags name, as the rows, columns and fields of `fit`."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from jaxtyping import Float, Int
from scipy.sparse import coo_array, csr_array

from jaxfm.cli.libfm.flags import Flags
from jaxfm.data.columns import Id, Number, Tokens
from jaxfm.io import Labelled, libfm, read

_MOST_IN_ONE_GROUP = 2**24  # past this a label for each column costs too much, so `fit` finds the fields


class Cases(NamedTuple):
    X: Any  # a sparse matrix, or with relations a table
    y: Float[np.ndarray, " rows"]


class Data(NamedTuple):
    train: Cases
    test: Cases
    validation: Cases | None
    columns: Any
    fields: Int[np.ndarray, " features"] | None
    group_of: dict[str, int]  # libFM's number for each field's name
    n_groups: int
    sources: list[Path]


def read_data(flags: Flags, least_width: int) -> Data:
    sources = [flags.meta] if flags.meta else []
    paths = [flags.train, flags.test, *[flags.validation] * (flags.method == "sgda")]
    parts = [_read_cases(path, flags.task, sources) for path in paths if path]
    width = max(least_width, *(part.X.shape[1] for part in parts))
    groups = _read_groups(flags.meta, width) if flags.meta else None
    if groups is None and width <= _MOST_IN_ONE_GROUP:
        groups = np.zeros(width, np.int64)
    for part in parts:
        part.X.resize(len(part.y), width if groups is None else len(groups))
    numbers = [0] if groups is None else np.unique(groups).tolist()
    group_of = {str(group): group for group in numbers}
    n_groups = max(numbers, default=0) + 1
    validation = parts[2] if len(parts) > 2 else None
    data = Data(parts[0], parts[1], validation, Number(scale=False), groups, group_of, n_groups, sources)
    return _with_relations(data, flags.relation) if flags.relation else data


def _read_cases(path: Path, task: str, sources: list[Path]) -> Cases:
    if path.exists() and not path.is_dir():
        sources.append(path)
        labelled = read(path, format="libsvm")
        assert isinstance(labelled, Labelled)
        X, y = labelled
    else:
        sources += (files := [libfm.find_matrix(path), libfm.find_targets(path)])
        X = libfm.read_matrix(files[0])
        y = libfm.read_targets(files[1])
        if X.shape[0] != len(y) or not len(y):
            raise ValueError(f"{files[0]} has {X.shape[0]:,} rows, and {files[1]} has {len(y):,} targets")
    return Cases(csr_array(X), (y > 0).astype(np.int64) if task == "c" else y)


def _read_groups(path: Path, width: int) -> Int[np.ndarray, " features"]:
    if len(groups := libfm.read_numbers(path)) < width:
        raise ValueError(f"{path} has groups for {len(groups):,} features, but there are {width:,}")
    return groups


def _with_relations(data: Data, prefixes: list[Path]) -> Data:
    """A table with a column of tokens for each group of the main features, and one of ids for each block."""
    used = np.unique(data.train.X.indices)
    used_groups = np.zeros(len(used), np.int64) if data.fields is None else data.fields[used]
    group_of = {f"group {group}": group for group in np.unique(used_groups).tolist()}
    columns: dict[str, Any] = dict.fromkeys(group_of, Tokens())
    tables = []
    n_groups = data.n_groups
    for cases in (data.train, data.test):
        entries = cases.X.tocoo()
        own = np.zeros(entries.nnz, np.int64) if data.fields is None else data.fields[entries.col]
        tables.append({name: _tokens(entries, own == group) for name, group in group_of.items()})
    for number, prefix in enumerate(prefixes):
        name = f"relation {number}"
        path = libfm.find_matrix(prefix)
        block = libfm.read_matrix(path)
        lists = [Path(f"{prefix}.{part}") for part in ("train", "test")]
        for table, rows, cases in zip(tables, lists, (data.train, data.test), strict=True):
            table[name] = _read_block_rows(rows, len(cases.y), block.shape[0])
        meta = Path(f"{prefix}.groups")
        groups = _read_groups(meta, block.shape[1]) if meta.exists() else None
        data.sources.extend([path, *lists, *[meta] * meta.exists()])
        columns[name] = Id(side=_side_table(name, block, groups, n_groups, tables))
        group_of[name] = n_groups
        n_groups += 1 if groups is None else int(groups.max(initial=0)) + 1
    train, test = (Cases(pa.table(table), part.y) for table, part in zip(tables, data[:2], strict=True))
    return Data(train, test, None, columns, None, group_of, n_groups, data.sources)


def _read_block_rows(path: Path, n_cases: int, n_rows: int) -> Int[np.ndarray, " cases"]:
    if len(rows := libfm.read_numbers(path)) != n_cases:
        raise ValueError(f"{path} has {len(rows):,} numbers, but there are {n_cases:,} cases")
    if rows.max() >= n_rows:
        raise ValueError(f"{path} names the row {rows.max()}, but its block has {n_rows:,} rows, from 0")
    return rows


def _side_table(
    name: str, block: coo_array, groups: Int[np.ndarray, " features"] | None, first: int, tables: list[dict]
) -> dict[str, Any] | None:
    """A column of tokens for each group of the block's features."""
    ids = np.unique(np.concatenate([block.row, *(table[name] for table in tables)]))
    entries = coo_array((block.data, (ids.searchsorted(block.row), block.col)), (len(ids), block.shape[1]))
    # A feature of one row alone says no more than that row's id.
    _, feature, counts = np.unique(block.col, return_inverse=True, return_counts=True)
    is_shared = counts[feature] > 1
    own = first + (np.zeros(block.nnz, np.int64) if groups is None else groups[block.col])
    attributes = {
        f"group {group}": _tokens(entries, is_shared & (own == group)) for group in np.unique(own[is_shared])
    }
    return {name: ids, **attributes} if attributes else None


def _tokens(entries: coo_array, is_chosen: np.ndarray) -> pa.Array:
    """For each row, `{feature: value}` of the chosen entries."""
    chosen = (entries.data[is_chosen], (entries.row[is_chosen], entries.col[is_chosen]))
    rows = csr_array(chosen, entries.shape)
    return pa.MapArray.from_arrays(rows.indptr.astype(np.int32), rows.indices, rows.data)
