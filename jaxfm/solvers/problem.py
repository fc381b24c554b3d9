"""What every solver is given, and what it hands to the loop that drives it."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Float, Int, PRNGKeyArray
from scipy.sparse import csr_array

from jaxfm.data.side import Side
from jaxfm.models.fm import FM, FMParams
from jaxfm.solvers.plan import padded_features
from jaxfm.tasks import Task

Figures = dict[str, Float[Array, ""]]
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


@dataclass(frozen=True)
class Problem:
    """Checked training rows, in standardised units. The task's link and labels are filled in.

    `start` holds parameters to start from, with an intercept as `first_params` has it.
    """

    model: FM
    task: Task
    matrix: csr_array
    y: Float[np.ndarray, " rows"]
    weight: Float[np.ndarray, " rows"]
    fields: Int[np.ndarray, " features"]
    field_names: tuple[str, ...]
    noise_fields: tuple[int, ...] = ()
    side: tuple[Side, ...] = ()
    start: FMParams | None = None
    choices: Choices | None = None
    groups: Int[np.ndarray, " rows"] | None = None  # of `Ranking(group=)`

    @property
    def n_fields(self) -> int:
        return len(self.field_names)

    @property
    def is_warm(self) -> bool:
        """Whether `start` has been fitted, unlike `jaxfm.init`'s zero linear weights and small factors."""
        if self.start is None:
            return False
        _, linear, factors = self.start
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

    def first_params(self) -> FMParams:
        """In the solvers' padded tables: `start`, or else zeros and the intercept that fits the target."""
        size = padded_features(len(self.fields))
        if self.start is not None:
            (bias, linear, factors), spare = self.start, (0, size - len(self.fields))
            padded = bias, np.pad(linear, spare), np.pad(factors, [spare, (0, 0)])
            return FMParams(*(filled(np.shape(part), np.asarray(part)) for part in padded))
        intercept = self.task.first_intercept(self.y, self.weight)
        bias = filled(intercept.shape, intercept if self.model.bias or intercept.ndim else 0)
        return FMParams(bias, filled(size), filled((size, self.model.rank)))

    @cached_property
    def counts(self) -> Float[np.ndarray, " features"]:
        """The rows that hold each feature, by weight."""
        holds = csr_array(
            (np.ones(self.matrix.nnz), self.matrix.indices, self.matrix.indptr), self.matrix.shape
        )
        return (self.weight @ holds).astype(np.float32)

    @cached_property
    def pairs(self) -> float:
        """About how many pairs of unit entries a row holds."""
        squares = np.average(self.matrix.power(2).sum(1), weights=self.weight)
        return max(float(squares * (squares - 1) / 2), 1.0)

    def fingerprint(self) -> int:
        """A checksum of the rows, and of a sample of the side information."""
        arrays = self.matrix.indptr, self.matrix.indices, self.matrix.data, self.y, self.weight, self.fields
        parts = *arrays, *(side.components[:: len(side.components) // 4096 + 1] for side in self.side)
        return reduce(lambda total, array: zlib.crc32(np.ascontiguousarray(array).data, total), parts, 0)

    def first_factor_scale(self) -> float:
        """The size of factor at which interactions start out with a modest share of the variance."""
        return 0.25 * self.pairs**-0.15


def filled(shape: int | tuple[int, ...], value: float | np.ndarray = 0, dtype: str = "f4") -> Array:
    """Like `jnp.full`, but with nothing to compile."""
    return jax.device_put(np.full(shape, value, dtype))


def derive_key(key: PRNGKeyArray, *numbers: int) -> PRNGKeyArray:
    """Like `jax.random.fold_in`, but on the host: nothing to compile, and no wait for the device."""
    seeds = np.random.SeedSequence([*np.asarray(jax.random.key_data(key)).tolist(), *numbers])
    return jax.random.wrap_key_data(jax.device_put(seeds.generate_state(2)), impl="threefry2x32")


class Draw(NamedTuple):
    """Parameters, and what else a prediction needs, under the names of the NumPyro model's sites."""

    params: FMParams
    hyper: dict[str, Float[Array, "..."]]


def draw_from_sites(sites: Mapping[str, Any]) -> Draw:
    """Pick the parameters and hyperparameters out of NumPyro's samples."""
    if missing := [name for name in FMParams._fields if name not in sites]:
        raise ValueError(f"The samples lack the sites {missing}, which `jaxfm.bayes.prior` records.")
    params = FMParams(*(sites[name] for name in FMParams._fields))
    return Draw(params, {name: sites[name] for name in HYPER_SITES if name in sites})


def without_padding(draw: Draw, n_features: int) -> Draw:
    """A solver's draw with its tables cut to the real features."""
    bias, linear, factors = draw.params
    hyper = {
        name: part[:n_features] if name == "noise_weights" else part for name, part in draw.hyper.items()
    }
    return Draw(FMParams(bias, linear[:n_features], factors[:n_features]), hyper)


class Run(NamedTuple):
    """A solver made ready for one problem. `step` is pure, and the state's tables may be padded."""

    init: Callable[[], Any]
    step: Callable[[PRNGKeyArray, Any, Any], tuple[Any, Figures]]
    data: Any
    draw: Callable[[Any], Draw]
