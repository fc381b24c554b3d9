"""The kinds of column."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any, Literal

Scale = bool | Literal["auto", "standard", "log"]


@dataclass(frozen=True)
class Id:
    """A column of labels: one feature for each distinct value.

    Args:
        side: a table of the ids' attributes, one row for each, joined on the column of the same name.
        history: other columns. What an id shares a training row with there is an attribute of it.
        buckets: hash the ids into this many features, and keep no vocabulary.
        min_count: ids with fewer training rows share one feature, which unseen ids use too.
    """

    side: Any = field(default=None, compare=False, repr=False)
    history: Any = ()
    buckets: int | None = None
    min_count: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "history", column_tuple(self.history))
        object.__setattr__(self, "min_count", _whole("min_count", self.min_count, 1))
        if self.buckets is not None:
            object.__setattr__(self, "buckets", _whole("buckets", self.buckets, 1))
            if self.side is not None or self.history or self.min_count > 1:
                raise ValueError(
                    "buckets merges ids, so it cannot go with side, history or min_count; drop one."
                )


@dataclass(frozen=True)
class Number:
    """A column of amounts: one feature.

    Args:
        scale: `"auto"` or `True` standardises, after compressing a heavy tail if there is one.
            `"standard"` never compresses, `"log"` always takes sign(x) log(1 + |x|) first, and
            `False` keeps the values as they are.
        bins: instead, one feature for each of up to this many quantile bins. `scale` then has no effect.
    """

    scale: Scale = "auto"
    bins: int | None = None

    def __post_init__(self) -> None:
        if self.bins is not None:
            object.__setattr__(self, "bins", _whole("bins", self.bins, 2))
        if self.scale is True:
            object.__setattr__(self, "scale", "auto")
        if self.scale is not False and self.scale not in ("auto", "standard", "log"):
            raise ValueError(f"scale must be 'auto', 'standard', 'log', True or False, not {self.scale!r}.")


@dataclass(frozen=True)
class Tokens:
    """A column whose cells hold several labels, as text, a list or `{token: value}`. Repeats add.

    Args:
        separator: what text is split on; `None` is white space.
    """

    separator: str | None = None

    def __post_init__(self) -> None:
        if self.separator is not None and not (isinstance(self.separator, str) and self.separator):
            raise ValueError(f"separator must be some text, or None for white space, not {self.separator!r}.")


Kind = Id | Number | Tokens


def column_tuple(columns: Hashable | Iterable[Hashable] | None) -> tuple[Hashable, ...]:
    """One column name or several, as a tuple without repeats."""
    if isinstance(columns, Iterable) and not isinstance(columns, str):
        return tuple(dict.fromkeys(columns))
    return () if columns is None else (columns,)


def _whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) < 2**31:
        raise ValueError(f"{name} must be a whole number from {least} to below 2**31, not {value!r}.")
    return int(value)
