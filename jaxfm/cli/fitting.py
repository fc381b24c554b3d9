"""The `fit` subcommand, and the task and solver that its options describe."""

import inspect
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import jaxfm
from jaxfm.cli import output
from jaxfm.cli.options import (
    INPUT,
    OUTPUT,
    SideFile,
    json_option,
    name_pair,
    names_option,
    quiet_option,
    reading_options,
    side_file,
)

if TYPE_CHECKING:
    from jaxfm.cli.inputs import Training

SOLVERS = {"gibbs": "Gibbs", "nuts": "NUTS", "als": "ALS", "sgd": "SGD"}
TASKS = ("regression", "binary", "ordinal", "ranking")


@click.command()
@click.argument("train", type=INPUT)
@click.option("--target", metavar="COLUMN", help="The column to predict. libsvm text and --item need none.")
@click.option("--out", type=OUTPUT, required=True, metavar="MODEL", help="Where to save the model.")
@names_option("--categorical", "The columns that hold ids, or 'none' if all whole numbers are amounts.")
@names_option("--tokens", "The columns whose cells hold several ids, such as genres or words.")
@click.option("--token-separator", help="What separates those ids.  [default: white space]")
@names_option("--ignore", "Columns to leave out.")
@click.option(
    "--side",
    multiple=True,
    metavar="[COLUMN=]FILE",
    callback=lambda context, option, values: [side_file(value, option, context) for value in values],
    help="A file of attributes, with one row for each id of that column. May be repeated.",
)
@click.option(
    "--history",
    multiple=True,
    metavar="COLUMN=OTHER",
    callback=lambda _context, _option, values: list(map(name_pair, values)),
    help="Describe each id by what it occurs with in the other column. May be repeated.",
)
@click.option("--weights", metavar="COLUMN", help="The column that holds each row's weight.")
@click.option("--test", type=INPUT, help="A file on which to evaluate the model.")
@click.option("--validation", type=INPUT, help="A file to watch while fitting; sgd and rankings stop on it.")
@click.option("--rank", type=click.IntRange(min=0), metavar="N", help="Factors per feature; 0 is linear.")
@click.option("--task", type=click.Choice(TASKS), help="[default: binary for two labels, else regression]")
@click.option("--item", metavar="COLUMN", help="ranking: the chosen item. A --target is then its strength.")
@click.option("--group", metavar="COLUMN", help="ranking: rows to order by --target; qid for libsvm text.")
@click.option("--loss", type=click.Choice(["softmax", "bpr", "squared"]), help="ranking: what to minimise.")
@names_option("--context", "ranking: columns of the query, even if the item determines them.")
@names_option("--labels", "ordinal: the labels from lowest to highest. Numbers need none.")
@names_option("--noise-by", "gibbs, nuts: id columns whose ids each get a noise level of their own.")
@click.option("--solver", type=click.Choice(SOLVERS), help="[default: gibbs; for ranking, als or sgd]")
@click.option("--warmup", type=int, metavar="N", help="gibbs, nuts: draws to discard first.")
@click.option("--draws", type=int, metavar="N", help="gibbs, nuts: draws to keep.")
@click.option("--chains", type=int, metavar="N", help="gibbs, nuts: independent chains.  [default: 1]")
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
    side: list[SideFile],
    history: list[tuple[str, str]],
    weights: str | None,
    test: Path | None,
    validation: Path | None,
    rank: int | None,
    task: str | None,
    item: str | None,
    group: str | None,
    loss: Any,
    context: list[str],
    labels: list[str],
    noise_by: list[str],
    solver: str | None,
    warmup: int | None,
    draws: int | None,
    chains: int | None,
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
      jaxfm fit ratings.csv --target rating --categorical user,item --task ordinal \\
        --noise-by user,item --chains 4 --out m.safetensors
      jaxfm fit ratings.csv --target rating --side user=users.csv --side item=films.csv \\
        --history user=item --tokens genres --token-separator '|' --out m.safetensors
      jaxfm fit survey.csv --target answer --task ordinal --labels no,maybe,yes --out m.safetensors
      jaxfm fit clicks.csv --task ranking --item film --categorical user --out m.safetensors
      jaxfm fit u1.base --no-header --target c3 --categorical c1,c2 --ignore c4 --out m.safetensors
      jaxfm fit train.libsvm --test test.libsvm --solver als --out m.safetensors
    """
    from jaxfm.cli import inputs

    output.check_destination(out, [train, test, validation, *(file.path for file in side)])
    if output.is_stream(out):
        raise click.UsageError(f"--out {out} is not a regular file")
    if token_separator is not None and not tokens:
        raise click.UsageError("--token-separator needs --tokens")
    if labels and task != "ordinal":
        raise click.UsageError("--labels needs --task ordinal")
    _check_ranking(task, noise_by, item=item, group=group, loss=loss, context=context)
    chosen_solver = _solver(
        solver, task, warmup=warmup, draws=draws, chains=chains, sweeps=sweeps, epochs=epochs, l2=l2
    )
    roles = inputs.Roles(
        target, weights, categorical, tokens, ignore, noise_by, side, history, item, group, context
    )
    order = _labels(labels)
    training = inputs.read_training(train, roles, reading, any(isinstance(label, str) for label in order))
    # Read now, so that a mistake in one of these files does not cost a fit.
    validation_rows = inputs.read_rows(validation, training.layout, reading) if validation else None
    test_rows = inputs.read_rows(test, training.layout, reading) if test else None

    fitted = jaxfm.fit(
        training.X,
        training.y,
        model=jaxfm.FM() if rank is None else jaxfm.FM(rank=rank),
        task=_task(task, order, loss, training),
        solver=chosen_solver,
        categorical=training.categorical,
        columns=dict.fromkeys(training.tokens, jaxfm.Tokens(token_separator)) | dict(training.ids) or None,
        weights=training.weights,
        validation=validation_rows,
        key=seed,
        progress=False if quiet else None,
    )
    jaxfm.save(fitted, out)
    if not (quiet or as_json):
        output.say(f"{fitted}\nSaved to {click.format_filename(out)}")
    held_out = {"validation": validation_rows, "test": test_rows}
    figures = {
        name: jaxfm.evaluate(fitted, *inputs.with_groups(rows)) for name, rows in held_out.items() if rows
    }
    output.print_figures_by_name(figures, as_json)


def _check_ranking(task: str | None, noise_by: list[str], **options: Any) -> None:
    given = [name for name, value in options.items() if value]
    if task != "ranking":
        if given:
            raise click.UsageError(f"--{given[0]} needs --task ranking")
    elif ("item" in given) == ("group" in given):
        raise click.UsageError(
            "--task ranking takes one of --item, the column of chosen items, and --group, the column "
            "whose rows are ordered by --target"
        )
    elif noise_by:
        raise click.UsageError("--noise-by does not apply to --task ranking")


def _solver(name: str | None, task: str | None, **settings: float | None) -> Any:
    """A solver with the given settings, refusing those of another; None leaves the choice to the library."""
    given = {setting: value for setting, value in settings.items() if value is not None}
    if name is None:
        if not given:
            return None
        name = "gibbs" if task != "ranking" else "sgd" if "epochs" in given else "als"
        if task == "ranking" and not given.keys() & {"epochs", "sweeps"}:
            raise click.UsageError(f"with --task ranking, --{next(iter(given))} needs --solver als or sgd")
    solver = getattr(jaxfm, SOLVERS[name])
    own = [setting for setting in settings if setting in inspect.signature(solver).parameters]
    if foreign := [setting for setting in given if setting not in own]:
        takes = ", ".join(f"--{setting}" for setting in own)
        raise click.UsageError(f"--{foreign[0]} does not apply to --solver {name}, which takes {takes}")
    return solver(**given)


def _labels(texts: list[str]) -> list[Any]:
    """Labels are numbers if all of them read as such, as in a file."""
    for kind in (int, float):
        with suppress(ValueError):
            return [kind(text) for text in texts]
    return texts


def _task(name: str | None, labels: list[Any], loss: Any, training: "Training") -> Any:
    """The task that the options describe, or None for the library's default."""
    if name == "ranking":
        return jaxfm.Ranking(training.item, training.group, loss, training.context)
    if name == "ordinal":
        return jaxfm.Ordinal(training.noise_by, labels or None)
    if not training.noise_by:
        return {"regression": jaxfm.Regression(), "binary": jaxfm.Binary(), None: None}[name]
    if name == "binary" or (name is None and len(training.X[training.y].unique()) == 2):
        raise click.UsageError(
            "--noise-by does not apply to a binary task: pass --task regression or ordinal"
        )
    return jaxfm.Regression(training.noise_by)
