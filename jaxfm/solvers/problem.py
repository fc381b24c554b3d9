"""What every solver is given, and what it hands to the loop that drives it."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int, PRNGKeyArray
from scipy.sparse import csr_array

from jaxfm import processes
from jaxfm.data.packed import Packed, pack, pack_by_field
from jaxfm.data.side import Side
from jaxfm.models.core import blank_params, with_tables
from jaxfm.models.ffm import FFMParams
from jaxfm.models.fields import Fields
from jaxfm.models.fm import FMParams
from jaxfm.solvers.plan import padded_features
from jaxfm.tasks import Task

Figures = dict[str, Float[Array, ""]]
Trace = dict[str, np.ndarray]
HYPER_SITES = (
    *("field_mean", "field_precision", "field_scale", "factor_scale"),
    *("noise_precision", "noise_weights", "noise_shape", "cutpoints"),
    *("side_weights", "side_precision", "side_scale"),
)


class Choices(NamedTuple):
    """The rows of `Ranking(item=)`, split."""

    queries: csr_array  # [rows, features]
    chosen: Int[np.ndarray, " rows"]
    items: csr_array  # [items, features]
    features: Int[np.ndarray, " items"]  # each item's own


class Streamed(NamedTuple):
    """Rows that are not in memory, and their totals."""

    shards: Iterator[tuple[csr_array, np.ndarray, np.ndarray]]  # each a matrix, y and weights; read once
    folder: Path
    n_rows: int
    total_weight: float
    counts: Float[np.ndarray, " features"]
    mass: Float[np.ndarray, " features"]
    checksum: int


@dataclass(frozen=True)
class Problem:
    """Checked training rows, in standardised units. The task's link and labels are filled in.

    `start` holds parameters to start from, with an intercept as `first_params` has it. With a `stream`, the
    rows here are a sample of it. `model_fields` are those of a field-aware model, which may be finer.
    If the `mesh` spans processes, the rows here are this one's, while every total is over all of them.
    """

    model: Any
    task: Task
    matrix: csr_array
    y: Float[np.ndarray, " rows"]
    weight: Float[np.ndarray, " rows"]
    fields: Int[np.ndarray, " features"]
    field_names: tuple[str, ...]
    noise_fields: tuple[int, ...] = ()
    side: tuple[Side, ...] = ()
    start: Any = None
    choices: Choices | None = None
    groups: Int[np.ndarray, " rows"] | None = None  # of `Ranking(group=)`
    model_fields: Fields | None = None
    stream: Streamed | None = None
    mass_is_count: bool = False  # for a penalty that counts a feature's rows, whatever its values
    mesh: Mesh | None = None

    @property
    def n_fields(self) -> int:
        return len(self.field_names)

    @property
    def width(self) -> int:
        """The factors of one feature."""
        return self.model.width(self.model_fields.count if self.model_fields else 1)

    def total(self, values: Any) -> Any:
        """The sum over the processes."""
        return processes.total(self.mesh, values)

    @cached_property
    def n_rows(self) -> int:
        return self.stream.n_rows if self.stream else int(self.total(len(self.y)))

    @cached_property
    def own_rows(self) -> range:
        """The numbers of this process's rows, among those of one process after another."""
        first = sum(processes.gather(self.mesh, len(self.y))[: processes.number(self.mesh)])
        return range(first, first + len(self.y))

    @cached_property
    def row_length(self) -> float:
        """The entries of an average row."""
        return float(self.total(self.matrix.nnz) / self.total(len(self.y)))

    @cached_property
    def total_weight(self) -> float:
        return self.stream.total_weight if self.stream else float(self.total(self.weight.sum()))

    @cached_property
    def label_counts(self) -> Float[np.ndarray, " labels"]:
        """The rows with each label, by weights that are 1 on average. A task may have no labels."""
        if (labels := self.task.fixed_target().labels) is None:
            return np.zeros(0)
        weights = self.total(np.bincount(self.y.astype(int), self.weight, len(labels)))
        return weights * self.total(len(self.y)) / weights.sum()

    def shuffled(self) -> tuple[Int[np.ndarray, " rows"], Int[np.ndarray, " rows"]]:
        """This process's rows in the order of one fixed shuffle of all rows, and their places in it."""
        own, order = self.own_rows, np.arange(self.n_rows, dtype=np.min_scalar_type(-self.n_rows - 1))
        np.random.default_rng(0).shuffle(order)
        places = np.flatnonzero((own.start <= order) & (order < own.stop))
        return order[places] - own.start, places

    @property
    def is_warm(self) -> bool:
        """Whether `start` has been fitted, unlike `jaxfm.init`'s zero linear weights and small factors."""
        if self.start is None:
            return False
        linear, factors = self.start[1:3]
        return bool(linear.any() or (factors.size and factors.std() > 0.7 * self.first_factor_scale()))

    def one_hot_fields(self) -> tuple[int, ...]:
        """The fields of several features that give a row at most one of them, of value 1."""
        matrix, fields = self.matrix, self.fields[self.matrix.indices]
        by_field = csr_array((matrix.data, fields, matrix.indptr), (len(self.y), self.n_fields), copy=True)
        by_field.sum_duplicates()
        others = np.union1d(fields[matrix.data != 1], by_field.indices[by_field.data != 1])
        return tuple(np.setdiff1d(np.flatnonzero(np.bincount(self.fields) > 1), others).tolist())

    def check_noise_fields(self, one_hot: tuple[int, ...]) -> None:
        if wrong := [self.field_names[field] for field in self.noise_fields if field not in one_hot]:
            raise ValueError(f"noise_by takes id columns, which {wrong[0]!r} is not.")

    def pack(self, matrix: csr_array, slots: int) -> tuple[Packed, Int[np.ndarray, " rows"]]:
        fields = self.model_fields
        if processes.is_shared(self.mesh):  # whose rows must all have one layout
            longest = processes.largest(self.mesh, np.diff(matrix.indptr).max(initial=1))
            packed, place = pack(matrix, slots, width=longest)
            return packed._replace(field=fields.numbers[packed.rows.index] if fields else None), place
        if fields:
            return pack_by_field(matrix, slots, fields.numbers, fields.count, is_whole=not self.choices)
        return pack(matrix, slots)

    def first_params(self) -> Any:
        """In the solvers' padded tables: `start`, or else zeros and the intercept that fits the target."""
        size = padded_features(len(self.fields))
        if self.start is not None:
            (linear, factors), spare = self.start[1:3], (0, size - len(self.fields))
            padded = self.start._replace(
                linear=np.pad(linear, spare), factors=np.pad(factors, [spare, (0, 0)])
            )
            return jax.tree.map(lambda part: filled(np.shape(part), np.asarray(part)), padded)
        intercept = self.task.first_intercept(self.label_counts)
        bias = filled(intercept.shape, intercept if self.model.bias or intercept.ndim else 0)
        tables = FMParams(bias, filled(size), filled((size, self.width)))
        if self.model_fields is None:
            return tables
        shapes = blank_params(self.model, self.model_fields)
        return with_tables(jax.tree.map(lambda part: filled(part.shape), shapes), tables)

    @cached_property
    def counts(self) -> Float[np.ndarray, " features"]:
        """The rows that hold each feature, by weight."""
        return self.stream.counts if self.stream else self.total(sum_columns(self.matrix, self.weight, 0))

    @cached_property
    def mass(self) -> Float[np.ndarray, " features"]:
        """Σ weight · x² for each feature."""
        if self.mass_is_count:
            return self.counts
        if self.stream:
            return self.stream.mass
        has_amounts = self.total((self.matrix.data != 1).any())
        return self.total(sum_columns(self.matrix, self.weight, 2)) if has_amounts else self.counts

    @cached_property
    def pairs(self) -> float:
        """About how many pairs of unit entries a row holds."""
        squares = self.mass.sum(dtype=float) / self.total_weight
        return max(float(squares * (squares - 1) / 2), 1.0)

    @cached_property
    def fingerprint(self) -> int:
        """A checksum of the rows, their layout on devices, and a sample of the side information."""
        arrays = self.matrix.indptr, self.matrix.indices, self.matrix.data, self.y, self.weight, self.fields
        parts = *arrays, *(side.components[:: len(side.components) // 4096 + 1] for side in self.side)
        own = checksum(
            *parts,
            self.groups,
            self.stream and self.stream.checksum,
            1 if self.mesh is None else self.mesh.size,
        )
        return checksum(*processes.gather(self.mesh, own))

    def first_factor_scale(self) -> float:
        """The size of factor at which interactions start out with a modest share of the variance."""
        return 0.25 * self.pairs**-0.15


def checksum(*arrays: Any) -> int:
    """Of arrays, bytes and numbers. None counts for nothing."""
    given = (np.ascontiguousarray(array).data for array in arrays if array is not None)
    return reduce(lambda total, data: zlib.crc32(data, total), given, 0)


def sum_columns(
    matrix: csr_array, weight: Float[np.ndarray, " rows"], power: int
) -> Float[np.ndarray, " features"]:
    """Σ weight · xᵖᵒʷᵉʳ over each column's entries."""
    values = matrix.data.astype(float) ** power if power else np.ones(matrix.nnz)
    return (weight @ csr_array((values, matrix.indices, matrix.indptr), matrix.shape)).astype(np.float32)


def filled(shape: int | tuple[int, ...], value: float | np.ndarray = 0, dtype: str = "f4") -> Array:
    """Like `jnp.full`, but with nothing to compile."""
    return jax.device_put(np.full(shape, value, dtype))


def derive_key(key: PRNGKeyArray, *numbers: int) -> PRNGKeyArray:
    """Like `jax.random.fold_in`, but on the host: nothing to compile, and no wait for the device."""
    seeds = np.random.SeedSequence([*np.asarray(jax.random.key_data(key)).tolist(), *numbers])
    return jax.random.wrap_key_data(seeds.generate_state(2), impl="threefry2x32")  # type: ignore[arg-type]


class Draw(NamedTuple):
    """Parameters, and what else a prediction needs, under the names of the NumPyro model's sites."""

    params: Any
    hyper: dict[str, Float[Array, "..."]]


def draw_from_sites(sites: Mapping[str, Any]) -> Draw:
    """Pick the parameters and hyperparameters out of NumPyro's samples."""
    if missing := [name for name in FMParams._fields if name not in sites]:
        raise ValueError(f"The samples lack the sites {missing}, which `jaxfm.bayes.prior` records.")
    params: Any = FMParams(*(sites[name] for name in FMParams._fields))
    if "model_fields" in sites:
        *leading, n_features = np.shape(sites["model_fields"])
        first = np.asarray(sites["model_fields"])[(0,) * len(leading)]
        params = FFMParams._make((*params, Fields(first, n_features)))
    return Draw(params, {name: sites[name] for name in HYPER_SITES if name in sites})


def without_padding(draw: Draw, n_features: int) -> Draw:
    """A solver's draw with its tables cut to the real features."""
    bias, linear, factors = draw.params[:3]
    hyper = {
        name: part[:n_features] if name == "noise_weights" else part for name, part in draw.hyper.items()
    }
    return Draw(with_tables(draw.params, (bias, linear[:n_features], factors[:n_features])), hyper)


class Run(NamedTuple):
    """A solver made ready for one problem. `step` is pure, and the state's tables may be padded.

    `on_plateau` changes the state after a step without a gain on validation rows. Such a step does not count
    until `is_settling` has first been false of the states before and after a step. `review` is given the
    finished trace and the steps that were kept.
    """

    init: Callable[[], Any]
    step: Callable[[PRNGKeyArray, Any, Any], tuple[Any, Figures]]
    data: Any
    draw: Callable[[Any], Draw]
    on_plateau: Callable[[Any], Any] | None = None
    is_settling: Callable[[Any, Any], bool] | None = None
    review: Callable[[Trace, range], Trace] = lambda trace, kept: trace
