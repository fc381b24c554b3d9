"""The `recommend` subcommand."""

from pathlib import Path
from typing import Any

import click

import jaxfm
from jaxfm.cli import output
from jaxfm.cli.options import (
    INPUT,
    MODEL,
    exclude_option,
    k_option,
    quiet_option,
    reading_options,
    results_option,
)


@click.command()
@click.argument("model", type=MODEL)
@click.argument("queries", type=INPUT)
@click.option("--item", metavar="COLUMN", help="The ids to recommend.  [default: the ranking's item]")
@k_option("The length of each list.")
@exclude_option
@click.option("--candidates", type=INPUT, help="The items to choose from.  [default: all of the model's]")
@click.option(
    "--seed",
    type=click.IntRange(0, 2**32 - 1),
    metavar="N",
    help="Explore, by Thompson sampling. It needs a model from gibbs or nuts.",
)
@results_option("lists")
@reading_options
@quiet_option()
def recommend(
    *,
    model: Path,
    queries: Path,
    item: str | None,
    k: int,
    exclude: Path | None,
    candidates: Path | None,
    seed: int | None,
    out: Path | None,
    **reading: Any,
) -> None:
    """Write the best items for each row of QUERIES, as CSV with a line for each query and rank.

    Any model with an id column will do. Unless it is a ranking, the item is by default the id column
    that QUERIES lacks.

    \b
    Examples:
      jaxfm recommend model.safetensors users.csv -k 5 --exclude seen.csv --out lists.csv
      jaxfm recommend model.safetensors users.csv --item item --candidates showing.csv --seed 1
    """
    import numpy as np

    from jaxfm.cli import inputs
    from jaxfm.data.table import listing
    from jaxfm.io.names import find_columns
    from jaxfm.workflow.recommend import item_field

    if out:
        output.check_destination(out, [model, queries, exclude, candidates])
    fitted = jaxfm.load(model)
    if item is not None:
        (item,) = find_columns(model, [item], fitted.encoder.field_names)
    if fitted.encoder.kinds:
        written = inputs.read_any(queries, fitted, reading)
        X = inputs.as_trained(written, fitted)
    else:
        X, _ = inputs.read_rows(queries, None, reading)
    catalogue = fitted.catalogue(item_field(fitted, X, item))
    excluded, chosen = (
        inputs.read_items(path, fitted, catalogue.name, reading) for path in (exclude, candidates)
    )
    if fitted.encoder.kinds:
        of_items = chosen.column_names if chosen else []
        names = [name for name in inputs.query_columns(fitted, catalogue) if name not in of_items]
        if lacking := [name for name in names if name not in X.column_names]:
            raise ValueError(
                f"{queries}: no column is named {listing(lacking)}. To rank {catalogue.name!r}, "
                f"this model needs {listing(names)}"
            )
        shown = {name: inputs.as_values(written[name]) for name in names}
    else:
        shown = {"row": list(range(1, X.shape[0] + 1))}

    k = min(k, max(len(catalogue.ids) if chosen is None else len(chosen), 1))
    items, scores = jaxfm.recommend(fitted, X, catalogue.name, k, excluded, chosen, seed)
    query, place = np.nonzero(scores > -np.inf)
    columns: dict[str, Any] = {
        name: np.array(_cells(values), object)[query] for name, values in shown.items()
    }
    listed = _cells(items[query, place].tolist())
    for name, values in (("rank", place + 1), (str(catalogue.name), listed), ("score", scores[query, place])):
        while name in columns:  # A query may have a column named rank or score.
            name += "_"
        columns[name] = values
    output.write_columns({output.inert(name): values for name, values in columns.items()}, out)


def _cells(values: list[Any]) -> list[str]:
    texts = ["" if value is None else str(value) for value in values]
    cell_of = {text: output.text_cell(text) for text in set(texts)}
    return [cell_of[text] for text in texts]
