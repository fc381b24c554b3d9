"""The subcommands. Each reads files, makes a library call or two, and prints."""

import inspect
from pathlib import Path
from typing import Any

import click

import jaxfm
from jaxfm.cli import output
from jaxfm.cli.options import INPUT, OUTPUT, json_option, names_option, quiet_option, reading_options

SOLVERS = {"gibbs": "Gibbs", "nuts": "NUTS", "als": "ALS", "sgd": "SGD"}
TASKS = {"regression": "Regression", "binary": "Binary"}


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(jaxfm.__version__, message="jaxfm %(version)s")
def command() -> None:
    """Fit factorization machines to CSV, TSV, Parquet and libsvm files, and predict with them.

    \b
    Examples:
      jaxfm demo
      jaxfm fit train.csv --target rating --categorical user,item --out model.safetensors
      jaxfm evaluate model.safetensors test.csv
      jaxfm predict model.safetensors new.csv --out predictions.csv
    """


@command.command()
@quiet_option
@json_option
def demo(quiet: bool, as_json: bool) -> None:
    """Predict late flights, on data that ships with jaxfm.

    Fits the default model and a model without interactions (rank 0) to the flights that left New York
    in January 2013, and prints their figures on a held-out fifth.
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
@click.argument("train", type=INPUT)
@click.option("--target", metavar="COLUMN", help="The column to predict. A libsvm file needs none.")
@click.option("--out", type=OUTPUT, required=True, metavar="MODEL", help="Where to save the model.")
@names_option("--categorical", "The columns that hold ids, or 'none' if all whole numbers are amounts.")
@names_option("--tokens", "The columns whose cells hold several ids, such as genres or words.")
@click.option("--token-separator", help="What separates those ids.  [default: white space]")
@names_option("--ignore", "Columns to leave out.")
@click.option("--weights", metavar="COLUMN", help="The column that holds each row's weight.")
@click.option("--test", type=INPUT, help="A file on which to evaluate the model.")
@click.option("--validation", type=INPUT, help="A file to watch while fitting; sgd stops early on it.")
@click.option("--rank", type=click.IntRange(min=0), metavar="N", help="Factors per feature; 0 is linear.")
@click.option("--task", type=click.Choice(TASKS), help="[default: binary for two labels, else regression]")
@click.option("--solver", type=click.Choice(SOLVERS), default="gibbs", show_default=True)
@click.option("--warmup", type=int, metavar="N", help="gibbs, nuts: draws to discard first.")
@click.option("--draws", type=int, metavar="N", help="gibbs, nuts: draws to keep.")
@click.option("--sweeps", type=int, metavar="N", help="als: passes over the parameters.")
@click.option("--epochs", type=int, metavar="N", help="sgd: the most passes over the rows.")
@click.option("--l2", type=float, help="als, sgd: the penalty.  [default: automatic]")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, metavar="N", help="The random seed.")
@reading_options
@quiet_option
@json_option
def fit(
    *,
    train: Path,
    target: str | None,
    out: Path,
    categorical: list[str],
    tokens: list[str],
    token_separator: str | None,
    ignore: list[str],
    weights: str | None,
    test: Path | None,
    validation: Path | None,
    rank: int | None,
    task: str | None,
    solver: str,
    warmup: int | None,
    draws: int | None,
    sweeps: int | None,
    epochs: int | None,
    l2: float | None,
    seed: int,
    quiet: bool,
    as_json: bool,
    **reading: Any,
) -> None:
    """Fit a model to the file TRAIN, and save it.

    \b
    Examples:
      jaxfm fit ratings.csv --target rating --categorical user,item --rank 16 --out m.safetensors
      jaxfm fit u1.base --no-header --target c3 --categorical c1,c2 --ignore c4 --out m.safetensors
      jaxfm fit train.libsvm --test test.libsvm --solver als --out m.safetensors
    """
    from jaxfm.cli import inputs

    output.check_destination(out, [train, test, validation])
    if output.is_stream(out):
        raise click.UsageError(f"--out {out} is not a regular file")
    if token_separator is not None and not tokens:
        raise click.UsageError("--token-separator needs --tokens")
    chosen_solver = _solver(solver, warmup=warmup, draws=draws, sweeps=sweeps, epochs=epochs, l2=l2)
    roles = inputs.Roles(target, weights, categorical, tokens, ignore)
    training = inputs.read_training(train, roles, reading)
    # Read now, so that a mistake in one of these files does not cost a fit.
    validation_rows = inputs.read_rows(validation, training.layout, reading) if validation else None
    test_rows = inputs.read_rows(test, training.layout, reading) if test else None

    fitted = jaxfm.fit(
        training.X,
        training.y,
        model=jaxfm.FM() if rank is None else jaxfm.FM(rank=rank),
        task=getattr(jaxfm, TASKS[task])() if task else None,
        solver=chosen_solver,
        categorical=training.categorical,
        columns=dict.fromkeys(training.tokens, jaxfm.Tokens(token_separator)) or None,
        weights=training.weights,
        validation=validation_rows,
        key=seed,
        progress=False if quiet else None,
    )
    jaxfm.save(fitted, out)
    if not (quiet or as_json):
        click.echo(f"{fitted}\nSaved to {click.format_filename(out)}")
    held_out = {"validation": validation_rows, "test": test_rows}
    figures = {name: jaxfm.evaluate(fitted, *rows) for name, rows in held_out.items() if rows}
    output.print_figures_by_name(figures, as_json)


def _solver(name: str, **settings: float | None) -> Any:
    """Build a solver from the settings that were given, refusing those that belong to another."""
    solver = getattr(jaxfm, SOLVERS[name])
    own = [setting for setting in settings if setting in inspect.signature(solver).parameters]
    given = {setting: value for setting, value in settings.items() if value is not None}
    if foreign := [setting for setting in given if setting not in own]:
        takes = " and ".join(f"--{setting}" for setting in own)
        raise click.UsageError(f"--{foreign[0]} does not apply to --solver {name}, which takes {takes}")
    return solver(**given)


@command.command()
@click.argument("model", type=INPUT)
@click.argument("file", type=INPUT)
@click.option("--out", type=OUTPUT, help="Where to write the predictions.  [default: standard output]")
@reading_options
def predict(model: Path, file: Path, out: Path | None, **reading: Any) -> None:
    """Write a prediction for each row of FILE, as CSV.

    A binary model gives the probability of the label that the header names.

    \b
    Example:
      jaxfm predict model.safetensors new.csv --out predictions.csv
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
    output.write_column(heading, jaxfm.predict(fitted, X), out)


@command.command()
@click.argument("model", type=INPUT)
@click.argument("file", type=INPUT)
@click.option("--target", metavar="COLUMN", help="The true values.  [default: the model's target]")
@reading_options
@json_option
def evaluate(model: Path, file: Path, target: str | None, as_json: bool, **reading: Any) -> None:
    """Print how well a model predicts the rows of FILE.

    \b
    Example:
      jaxfm evaluate model.safetensors test.csv --json
    """
    from jaxfm.cli import inputs

    fitted = jaxfm.load(model)
    layout = inputs.model_layout(fitted, target or (None if fitted.target is None else str(fitted.target)))
    if layout and layout.target is None:
        raise click.UsageError("the model does not record its target's name, so pass --target")
    if target and not layout:
        raise click.UsageError("--target does not apply to a model of libsvm files, which hold their labels")
    output.print_figures(jaxfm.evaluate(fitted, *inputs.read_rows(file, layout, reading)), as_json)
