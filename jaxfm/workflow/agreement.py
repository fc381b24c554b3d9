"""One encoder and one target for rows that several processes hold. They exchange tallies, and never rows."""

import json
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from jax.sharding import Mesh
from jaxtyping import Float, Int

from jaxfm import processes
from jaxfm.data.arrow import from_numpy, to_numpy
from jaxfm.data.cells import decoded, parsed, read_amounts
from jaxfm.data.census import fit_tally
from jaxfm.data.chunks import joined_cells
from jaxfm.data.columns import Id, Number, Tokens
from jaxfm.data.encoder import Columns, Encoder, of_columns
from jaxfm.data.kinds import choose_kinds
from jaxfm.data.table import column_names, is_table, listing, read_columns
from jaxfm.tasks.target import is_numeric

# Past this many distinct amounts, neighbours stand in for each other. The extremes never do.
_MOST_AMOUNTS, _EXTREMES = 2**16, 2**10


class Tally(NamedTuple):
    """Cells that each stand for some rows, and for their weight."""

    cells: pa.Array
    weight: Float[np.ndarray, " cells"]
    rows: Float[np.ndarray, " cells"]


def check_same(mesh: Mesh | None, settings: Mapping[str, Any]) -> None:
    first, *others = map(json.loads, processes.gather_bytes(mesh, json.dumps(settings).encode()))
    for number, other in enumerate(others, start=1):
        for name in first:
            if first[name] != other.get(name):
                raise ValueError(
                    f"Every process must make the same fit, but the {name} is {first[name]} in process 0 and "
                    f"{other.get(name)} in process {number}."
                )


def shared_target(mesh: Mesh, target: pa.Array, weight: Float[np.ndarray, " rows"]) -> Tally:
    return _tally(mesh, "y", target, weight, is_numeric(target))


def shared_encoder(
    mesh: Mesh, X: Any, categorical: Any, columns: Columns, weight: Float[np.ndarray, " rows"]
) -> Encoder:
    """The encoder of all processes' rows, with the columns in the order of the first."""
    if not is_table(X):
        raise TypeError(f"Across processes X must be a table of ids and numbers, not {type(X).__name__}.")
    by_text = {str(name): name for name in column_names(X)}
    check_same(mesh, {"set of columns": listing(sorted(by_text), most=len(by_text))})
    order = json.loads(processes.gather_bytes(mesh, json.dumps(list(by_text)).encode())[0])
    names = [by_text[text] for text in order]
    table = dict(zip(names, read_columns(X, names), strict=True))
    (own,) = choose_kinds(table, [], [] if categorical is None else categorical, columns)
    for name, kind in own.items():
        if isinstance(kind, Tokens) or (isinstance(kind, Id) and (kind.history or kind.side is not None)):
            raise ValueError(
                f"Across processes a column is an Id or a Number, without side= or history=, unlike {name!r}."
            )
    tallies = {name: _tally(mesh, name, table[name], weight, isinstance(own[name], Number)) for name in names}
    (kinds,) = choose_kinds({name: tally.cells for name, tally in tallies.items()}, [], categorical, columns)
    check_same(mesh, {f"kind of {name!r}": repr(kind) for name, kind in kinds.items()})
    return of_columns([fit_tally(name, kinds[name], *tallies[name]) for name in names])


def _tally(
    mesh: Mesh, name: Hashable, cells: pa.Array, weight: Float[np.ndarray, " rows"], is_amount: bool
) -> Tally:
    encoded = pc.dictionary_encode(decoded(cells), null_encoding="encode")
    group = to_numpy(encoded.indices)
    if is_amount and len(encoded.dictionary) > _MOST_AMOUNTS:
        group, chosen = _runs(read_amounts(parsed(decoded(cells), name), name))
    else:
        chosen = np.empty(len(encoded.dictionary), np.int64)
        chosen[group] = np.arange(len(group))
    sums = [from_numpy(np.bincount(group, each).astype(float)) for each in (weight, None)]
    own = pa.record_batch([cells.take(from_numpy(chosen)), *sums], Tally._fields)
    with pa.ipc.new_stream(sink := pa.BufferOutputStream(), own.schema) as writer:
        writer.write(own)
    messages = processes.gather_bytes(mesh, sink.getvalue().to_pybytes())
    every = [pa.ipc.open_stream(message).read_next_batch() for message in messages]
    cells, weights, rows = (joined_cells([each[at] for each in every], name) for at in range(3))
    return Tally(cells, to_numpy(weights), to_numpy(rows))


def _runs(amounts: Float[np.ndarray, " rows"]) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " runs"]]:
    """Each row's run of neighbouring amounts, and each run's middle row. Gaps sort last, and make one run."""
    order, size = np.argsort(amounts), np.count_nonzero(~np.isnan(amounts))
    middle = np.linspace(_EXTREMES, size - _EXTREMES, _MOST_AMOUNTS).astype(int)
    edges = np.union1d(np.r_[:_EXTREMES, middle, size - _EXTREMES : size + 1], [len(amounts)])
    runs = np.empty_like(order)
    runs[order] = np.repeat(np.arange(len(edges) - 1), np.diff(edges))
    return runs, order[(edges[:-1] + edges[1:]) // 2]
