"""From a stream to a solver's problem, whose rows in memory are only a sample."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from jaxfm.data.arrow import from_numpy
from jaxfm.data.chunks import joined_cells
from jaxfm.processes import is_shared
from jaxfm.solvers import SGD
from jaxfm.solvers.problem import Streamed, checksum, sum_columns
from jaxfm.tasks import Ranking
from jaxfm.workflow.prepare import Prepared, Request, assemble, learn_units, rows_to_spare
from jaxfm.workflow.stream import Spool, spooled

_SHARD_ENTRIES = 2**22


@contextmanager
def prepare_stream(X: Any, y: Any, weights: Any, request: Request) -> Iterator[Prepared]:
    if not isinstance(request.solver, SGD | None):
        raise ValueError(f"{type(request.solver).__name__} needs all the rows at once. A stream takes SGD.")
    if isinstance(request.task, Ranking):
        raise ValueError("Ranking needs all the rows at once, so it takes no stream.")
    if is_shared(request.mesh):
        raise ValueError(
            "Across processes each holds its rows in memory, so X must be a table and no stream."
        )
    request = request._replace(solver=request.solver or SGD())
    with spooled(X, y, weights, request.categorical, request.columns, request.fields) as spool:
        task, units = learn_units(request, *_whole_target(spool))
        request = request._replace(
            task=task, fields=request.fields if request.fields is not None else spool.given_fields
        )
        problem, blank, _ = assemble(request, spool.encoder, units, spool.target_name, *spool.sample)
        counts, mass = np.zeros((2, spool.encoder.n_features))
        total, mark = 0.0, 0
        for matrix, target, weight in spool.encoded():
            counts += sum_columns(matrix, weight, 0)
            mass += sum_columns(matrix, weight, 2)
            total += float(weight.sum())
            mark = checksum(
                mark, matrix.indptr, matrix.indices, matrix.data, task.encode(target, units), weight
            )
            if blank.lookups and spool.n_rows > len(problem.y):  # for the ids that the sample lacks
                blank = replace(blank, lookups=blank.lookups.including(spool.encoder, matrix))
        size = max(_SHARD_ENTRIES * len(problem.y) // max(problem.matrix.nnz, len(problem.y)), 2**12)
        with closing(spool.shards(min(size, 2**19))) as parts:
            shards: Iterator[Any] = (
                (matrix, task.encode(target, units), weight) for matrix, target, weight in parts
            )
            spared = None
            if count := rows_to_spare(request, blank, spool.n_rows):
                first = next(shards)
                count = min(count, len(first[1]) // 2)
                spared, shards = (
                    (first[0][:count], first[1][:count], first[2][:count]),
                    chain([[part[count:] for part in first]], shards),
                )
                del first
            stream = Streamed(
                shards, spool.folder, spool.n_rows, total, counts.astype("f4"), mass.astype("f4"), mark
            )
            yield Prepared(replace(problem, stream=stream), replace(blank, n_rows=spool.n_rows), spared)


def _whole_target(spool: Spool) -> tuple[pa.Array, np.ndarray]:
    """The sample's target and weights, and at next to no weight the labels or extremes that it may lack."""
    _, target, weight = spool.sample
    extra = spool.labels if spool.labels is not None else from_numpy(np.array(spool.range or []))
    if not len(extra):
        return target, weight
    return joined_cells([target, extra], "y"), np.append(weight, np.full(len(extra), 1e-9 * weight.min()))
