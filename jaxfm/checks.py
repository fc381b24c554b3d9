"""Checks of the numbers that users give as settings."""

import math
from numbers import Integral, Real


def check_whole(owner: object, **least: int) -> None:
    """Refuse each named attribute of `owner` unless it is a whole number of at least the given size."""
    for name, low in least.items():
        value = getattr(owner, name)
        if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < low:
            raise ValueError(
                f"{type(owner).__name__}({name}=) must be a whole number of at least {low}, not {value!r}."
            )


def check_positive(owner: object, *names: str) -> None:
    """Refuse each named attribute of `owner` unless it is a finite number above zero."""
    for name in names:
        value = getattr(owner, name)
        if not isinstance(value, Real) or not 0 < float(value) < math.inf:
            raise ValueError(f"{type(owner).__name__}({name}=) must be a positive number, not {value!r}.")
