"""What the solvers and the workflow ask of a model. docs/architecture.md shows how to add one."""

from typing import Any, ClassVar, Protocol, runtime_checkable

from jaxtyping import PRNGKeyArray

from jaxfm.models.fields import Fields


@runtime_checkable
class Params(Protocol):
    """A NamedTuple that begins with these three, of which the two tables have a row for each feature.

    In any model but the FM, `fields` comes next, and then whatever else it learns. Such a pytree has the
    methods `pool`, `total` and `model`, as `FFMParams` shows.
    """

    @property
    def bias(self) -> Any: ...
    @property
    def linear(self) -> Any: ...
    @property
    def factors(self) -> Any: ...
    def __getitem__(self, at: Any, /) -> Any: ...


class Model:
    """A frozen dataclass of settings."""

    __dataclass_fields__: ClassVar[dict[str, Any]]
    rank: int
    bias: bool = True
    linear: bool = True
    dropout: float = 0.0
    has_network: ClassVar[bool] = False  # which SGD trains by Adam, and stops on held-out rows

    def width(self, n_fields: int) -> int:
        """The factors of one feature."""
        return self.rank

    def around(self, key: PRNGKeyArray, tables: Any, fields: Fields) -> Any:
        """The first pytree, given its bias and tables."""
        raise NotImplementedError
