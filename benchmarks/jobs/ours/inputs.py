"""A split as jaxfm's arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

import jaxfm
from benchmarks.split import Features, Split

PARTNERS = {"user": "item", "item": "user"}


def as_input(X: Features) -> Any:
    return pd.DataFrame(X) if isinstance(X, dict) else X


def fitter(
    split: Split, history: bool = False, fields: bool = False, **options: Any
) -> Callable[..., jaxfm.Fitted]:
    """`jaxfm.fit` on the training rows, ready to be called.

    Args:
        split: the rows, with any side tables and validation rows.
        history: describe users by their items, and items by their users.
        fields: name a matrix's fields.
        options: for `jaxfm.fit`.
    """
    partners = PARTNERS if history else {}
    columns = {
        name: jaxfm.Id(side=split.sides.get(name), history=partners.get(name))
        for name in split.sides | partners
    }
    if isinstance(split.train, dict):
        options["categorical"] = (
            [] if split.amounts else [name for name in split.train if name not in columns]
        )
    if fields:
        options["fields"] = split.fields
    return partial(
        jaxfm.fit,
        as_input(split.train),
        split.y,
        columns=columns or None,
        validation=split.validation,
        **options,
    )
