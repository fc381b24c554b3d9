"""The subcommands. Each reads files, makes a library call or two, and prints."""

from pathlib import Path
from typing import Any

import click

import jaxfm
from jaxfm.cli import output
from jaxfm.cli.fitting import fit
from jaxfm.cli.inspection import inspect
from jaxfm.cli.libfm.flags import libfm
from jaxfm.cli.options import (
    INPUT,
    MODEL,
    exclude_option,
    json_option,
    k_option,
    quiet_option,
    reading_options,
    results_option,
    stream_option,
    target_option,
    unlabelled_option,
)
from jaxfm.cli.recommendation import recommend


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(jaxfm.__version__, message="jaxfm %(version)s")
def command() -> None:
    """Fit factorization machines to CSV, TSV, Parquet, libsvm and libffm files, and predict with them.

    \b
    Examples:
      jaxfm demo
      jaxfm fit train.csv --target rating --categorical user,item --out model.safetensors
      jaxfm evaluate model.safetensors test.csv
      jaxfm inspect model.safetensors --plots pictures
      jaxfm predict model.safetensors new.csv --out predictions.csv
      jaxfm recommend model.safetensors users.csv -k 5 --exclude seen.csv
    """


@command.command()
@quiet_option(expose_value=True)
@json_option
def demo(quiet: bool, as_json: bool) -> None:
    """Predict late flights, on data that ships with jaxfm.

    Fits the default model and a model without interactions (rank 0) to the flights that left New York
    in January 2013, and prints their figures on a held-out fifth.

    \b
    Examples:
      jaxfm demo
      jaxfm demo --json
    """
    from jaxfm.cli.demo import flights

    train, test = flights()
    ids = train.drop_columns("late").column_names
    figures = {}
    for name, model in {"factorization machine": jaxfm.FM(), "rank 0": jaxfm.FM(rank=0)}.items():
        fitted = jaxfm.fit(train, "late", model=model, categorical=ids, progress=False if quiet else None)
        figures[name] = jaxfm.evaluate(fitted, test, "late")
        if model.rank and not (quiet or as_json):
            click.echo("Will a flight from New York arrive more than 15 minutes late? (January 2013)\n")
            click.echo(
                f"{fitted}\n\nOn {test.num_rows:,} other flights, beside a model without interactions:"
            )
    output.print_figures_by_name(figures, as_json)


@command.command()
@click.argument("model", type=MODEL)
@click.argument("file", type=INPUT)
@results_option("predictions")
@click.option(
    "--interval",
    "level",
    type=float,
    metavar="LEVEL",
    help="Add the columns low and high: the interval with this probability, such as 0.9.",
)
@stream_option("Read and write in chunks, so that FILE may be larger than memory.")
@reading_options
@quiet_option()
def predict(model: Path, file: Path, out: Path | None, level: float | None, **reading: Any) -> None:
    """Write a prediction for each row of FILE, or of standard input for -, as CSV.

    A binary model gives the probability of the label that the header names. An interval is for a
    new observation, or under a binary model for that probability. It needs a model from gibbs or nuts.

    \b
    Examples:
      jaxfm predict model.safetensors new.csv --out predictions.csv
      jaxfm predict model.safetensors new.csv --interval 0.9
      zcat log.csv.gz | jaxfm predict model.safetensors - --stream
    """
    from jaxfm.cli import inputs
    from jaxfm.data.arrow import cell_text

    if out:
        output.check_destination(out, [model, file])
    fitted = jaxfm.load(model)
    X, _ = inputs.read_rows(file, inputs.model_layout(fitted, target=None), reading)
    heading = "prediction"
    if isinstance(fitted.task, jaxfm.Binary) and fitted.labels:
        heading = f"P({fitted.target or 'label'}={cell_text(fitted.labels[1])})"

    def columns(rows: Any) -> dict[str, Any]:
        if level is None:
            return {heading: jaxfm.predict(fitted, rows)}
        low, high = jaxfm.interval(fitted, rows, level)
        return {heading: jaxfm.predict(fitted, rows), "low": low, "high": high}

    output.write_chunks(map(columns, X if reading["stream"] else [X]), out)


@command.command()
@click.argument("model", type=MODEL)
@click.argument("file", type=INPUT)
@target_option
@unlabelled_option
@k_option("ranking: the length of the lists that are judged.")
@exclude_option
@stream_option("Read in chunks, and hold only the encoded rows.")
@reading_options
@quiet_option()
@json_option
def evaluate(
    model: Path,
    file: Path,
    target: str | None,
    drop_unlabelled: bool,
    k: int,
    exclude: Path | None,
    as_json: bool,
    **reading: Any,
) -> None:
    """Print how well a model predicts the rows of FILE, or of standard input for -.

    \b
    Examples:
      jaxfm evaluate model.safetensors test.csv --json
      jaxfm evaluate ranking.safetensors later.csv --k 20 --exclude clicks.csv
    """
    from jaxfm.cli import inputs

    fitted = jaxfm.load(model)
    item = getattr(fitted.task, "item", None)
    if exclude and item is None:
        raise click.UsageError("--exclude needs a model from --task ranking --item")
    X, y = inputs.read_labelled(file, fitted, target, reading, drop_unlabelled)
    excluded = inputs.read_items(exclude, fitted, item, reading)
    output.print_figures(jaxfm.evaluate(fitted, X, y, k, excluded), as_json)


command.add_command(fit)
command.add_command(inspect)
command.add_command(libfm)
command.add_command(recommend)
