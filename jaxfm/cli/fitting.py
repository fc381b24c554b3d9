"""The `fit` subcommand."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import jaxfm
from jaxfm.cli import output, settings
from jaxfm.cli.options import (
    INPUT,
    OUTPUT,
    counts_option,
    json_option,
    name_pair,
    names_option,
    quiet_option,
    reading_options,
    side_file,
    sizes_option,
    stream_option,
    unlabelled_option,
)
from jaxfm.cli.settings import MODELS, SOLVERS, TASKS

if TYPE_CHECKING:
    from jaxfm.cli.roles import Roles


@click.command()
@click.argument("train", type=INPUT)
@click.option("--target", metavar="COLUMN", help="The column to predict. libsvm text and --item need none.")
@click.option("--out", type=OUTPUT, required=True, metavar="MODEL", help="Where to save the model.")
@click.option(
    "--checkpoint",
    type=OUTPUT,
    metavar="PATH",
    help="Keep the fit's progress in this file. The same command again resumes from it.",
)
@names_option("--categorical", "The columns that hold ids, or 'none' if all whole numbers are amounts.")
@names_option("--tokens", "The columns whose cells hold several ids, such as genres or words.")
@click.option("--token-separator", help="What separates those ids.  [default: white space]")
@names_option("--ignore", "Columns to leave out.")
@counts_option("--buckets", 1, "Hash ids into this many features.")
@counts_option("--min-count", 1, "Let ids with fewer rows share one feature.")
@counts_option("--bins", 2, "Cut numbers into this many quantile bins.")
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
@unlabelled_option
@click.option("--weights", metavar="COLUMN", help="The column that holds each row's weight.")
@click.option("--test", type=INPUT, help="A file on which to evaluate the model.")
@click.option("--validation", type=INPUT, help="A file to watch while fitting; sgd and rankings stop on it.")
@stream_option("Read the files in chunks, so that they may be larger than memory. Implies sgd.")
@click.option("--model", type=click.Choice(MODELS), default="fm", show_default=True)
@click.option("--rank", type=click.IntRange(min=0), metavar="N", help="Factors per feature; 0 is linear.")
@sizes_option("--hidden", "deepfm, xdeepfm: the units of each layer, such as 256,128.")
@sizes_option("--cin", "xdeepfm: the maps of each layer of interactions, such as 16,16.")
@click.option("--dropout", type=float, help="deepfm, xdeepfm: the share of units to drop in training.")
@click.option("--task", type=click.Choice(TASKS), help="[default: binary for two labels, else regression]")
@click.option("--item", metavar="COLUMN", help="ranking: the chosen item. A --target is then its strength.")
@click.option("--group", metavar="COLUMN", help="ranking: rows to order by --target; qid for libsvm text.")
@click.option("--loss", type=click.Choice(["softmax", "bpr", "squared"]), help="ranking: what to minimise.")
@names_option("--context", "ranking: columns of the query, even if the item determines them.")
@names_option("--labels", "ordinal: the labels from lowest to highest. Numbers need none.")
@names_option("--noise-by", "gibbs, nuts: id columns whose ids each get a noise level of their own.")
@click.option("--solver", type=click.Choice(SOLVERS), help="[default: gibbs if it applies, else als or sgd]")
@click.option("--warmup", type=int, metavar="N", help="gibbs, nuts: draws to discard first.")
@click.option("--draws", type=int, metavar="N", help="gibbs, nuts: draws to keep.")
@click.option("--chains", type=int, metavar="N", help="gibbs, nuts: independent chains.  [default: 1]")
@click.option("--sweeps", type=int, metavar="N", help="als: passes over the parameters.")
@click.option("--epochs", type=int, metavar="N", help="sgd: the most passes over the rows.")
@click.option("--batch-size", type=int, metavar="N", help="sgd: the rows in a step.")
@click.option("--patience", type=int, metavar="N", help="sgd: stop after this many epochs without a gain.")
@click.option(
    "--learning-rate",
    type=float,
    help="sgd: use Adam at this rate, such as 0.001.  [default: AdaGrad at an automatic rate]",
)
@click.option("--l2", type=float, help="als, sgd: the penalty.  [default: automatic]")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, metavar="N", help="The random seed.")
@reading_options
@quiet_option(expose_value=True)
@json_option
def fit(
    *,
    train: Path,
    out: Path,
    checkpoint: Path | None,
    drop_unlabelled: bool,
    test: Path | None,
    validation: Path | None,
    model: str,
    task: str | None,
    loss: Any,
    labels: list[str],
    solver: str | None,
    seed: int,
    quiet: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Fit a model to the file TRAIN, and save it. One of the files may be -, for standard input.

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
      jaxfm fit train.ffm --model ffm --validation valid.ffm --stream --out m.safetensors
      jaxfm fit log.csv.gz --target click --model deepfm --categorical site,ad --buckets 100000 \\
        --bins 16 --stream --out m.safetensors
    """
    click.get_current_context().ensure_object(output.Farewell).line += " " + _how_to_resume(checkpoint)
    from jaxfm.cli import inputs
    from jaxfm.cli.roles import Roles
    from jaxfm.cli.training import read_training

    roles = Roles(**_taken(options, Roles._fields))
    of_model = _taken(options, settings.MODEL_SETTINGS)
    of_solver = _taken(options, settings.SOLVER_SETTINGS)
    reading = options  # which is all that is left
    sources = [train, test, validation, *(file.path for file in roles.side)]
    _check_regular_file(out, sources, "--out")
    if checkpoint:
        _check_regular_file(checkpoint, sources, "--checkpoint", out)
    _check_together(roles, task, loss, labels, reading["stream"])
    chosen_model = settings.choose_model(model, of_model)
    chosen_solver = settings.choose_solver(solver, chosen_model, task, reading["stream"], of_solver)
    # Networks hold out rows of their own, except in a ranking.
    if of_solver["patience"] and not validation and (model in ("fm", "ffm") or task == "ranking"):
        raise click.UsageError("--patience needs --validation")
    order = settings.read_labels(labels)
    has_text_labels = any(isinstance(label, str) for label in order)
    training = read_training(train, roles, reading, has_text_labels, drop_unlabelled)
    # Read now, so that a mistake in one of these files does not cost a fit.
    validation_rows = inputs.read_rows(validation, training.layout, reading) if validation else None
    test_rows = inputs.read_rows(test, training.layout, reading) if test else None

    fitted = jaxfm.fit(
        training.X,
        training.roles.target,
        model=chosen_model,
        task=settings.choose_task(task, order, loss, training),
        solver=chosen_solver,
        categorical=training.categorical,
        columns=training.kinds,
        weights=training.roles.weights,
        validation=validation_rows,
        key=seed,
        checkpoint=checkpoint,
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


def _how_to_resume(checkpoint: Path | None) -> str:
    if checkpoint is None:
        return "With --checkpoint PATH, a fit can be resumed."
    return f"Run the same command again to resume from {output.visible(click.format_filename(checkpoint))}."


def _taken(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names}


def _check_regular_file(path: Path, sources: list[Path | None], flag: str, *outputs: Path) -> None:
    output.check_destination(path, sources, flag, outputs)
    if output.is_stream(path) or str(path) == "-":
        raise click.UsageError(f"{flag} {path} is not a regular file")


def _check_together(roles: "Roles", task: str | None, loss: Any, labels: list[str], stream: bool) -> None:
    if roles.token_separator is not None and not roles.tokens:
        raise click.UsageError("--token-separator needs --tokens")
    if labels and task != "ordinal":
        raise click.UsageError("--labels needs --task ordinal")
    settings.check_ranking(
        task, roles.noise_by, item=roles.item, group=roles.group, loss=loss, context=roles.context
    )
    whole_only = {
        "--task ranking": task == "ranking",
        "--side": roles.side,
        "--history": roles.history,
        "--noise-by": roles.noise_by,
    }
    for option, is_given in whole_only.items():
        if stream and is_given:
            raise click.UsageError(f"{option} needs all the rows at once, so it does not go with --stream")
