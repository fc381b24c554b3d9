"""The `inspect` subcommand: whatever can be said and drawn about a model."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click

import jaxfm
from jaxfm.cli import output
from jaxfm.cli.flags import in_flags
from jaxfm.cli.options import (
    INPUT,
    MODEL,
    json_option,
    quiet_option,
    reading_options,
    target_option,
    unlabelled_option,
)

PAIRS_SHOWN = 10


@click.command()
@click.argument("model", type=MODEL)
@click.option(
    "--plots",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    metavar="DIR",
    help="Save the pictures that apply in this folder, as PNG files.",
)
@click.option("--data", type=INPUT, help="Held-out rows with true values, for the diagnosis and calibration.")
@target_option
@unlabelled_option
@reading_options
@quiet_option()
@json_option
def inspect(
    model: Path,
    plots: Path | None,
    data: Path | None,
    target: str | None,
    drop_unlabelled: bool,
    as_json: bool,
    **reading: Any,
) -> None:
    """Print a model's summary, whether its sampler converged, and its strongest interactions.

    \b
    Examples:
      jaxfm inspect model.safetensors
      jaxfm inspect model.safetensors --plots pictures --data test.csv
    """
    from jaxfm.cli import inputs

    if target and not data:
        raise click.UsageError("--target needs --data")
    if plots and as_json:
        raise click.UsageError("--json prints only figures, so it does not go with --plots")
    if plots and not find_spec("matplotlib"):
        raise click.ClickException('--plots needs matplotlib: in the jaxfm checkout, pip install ".[plot]"')
    fitted = jaxfm.load(model)
    X, y = inputs.read_labelled(data, fitted, target, reading, drop_unlabelled) if data else (None, None)
    # A mistake in the rows must be an error here, or below it would pass for a picture that does not apply.
    figures = jaxfm.evaluate(fitted, X, y) if data else {}
    pairs = jaxfm.interactions(fitted, PAIRS_SHOWN) if fitted.model.rank and not fitted.model_fields else []
    if as_json:
        output.print_json(_report(fitted, X, figures, pairs))
        return
    if plots:
        plots.mkdir(parents=True, exist_ok=True)
    output.say(str(fitted))
    if data:
        output.say(f"\nOn {click.format_filename(data)}:")
        output.print_figures(figures, as_json=False)
    if fitted.is_posterior:
        output.say(f"\nConvergence:\n{_diagnosis(fitted, X)}")
    if pairs:
        pairs[:] = [
            pair._replace(first=output.visible(pair.first), second=output.visible(pair.second))
            for pair in pairs
        ]
        output.say(f"\nThe strongest interactions:\n{pairs}")
    if plots:
        click.echo()
        _save_plots(fitted, X, y, plots)


def _report(fitted: "jaxfm.Fitted", X: Any, figures: output.Figures, pairs: list[Any]) -> dict[str, Any]:
    convergence = None
    with suppress(ValueError):  # A point estimate, or too few draws.
        diagnosis = jaxfm.diagnose(fitted, X)
        convergence = {"max_rhat": diagnosis.max_rhat, "min_ess": diagnosis.min_ess}
    return {
        "model": type(fitted.model).__name__.lower(),
        "task": type(fitted.task).__name__.lower(),
        "rank": fitted.model.rank,
        "features": fitted.encoder.n_features,
        "rows": fitted.n_rows,
        "draws": fitted.n_draws,
        "data": figures or None,
        "convergence": convergence,
        "interactions": [pair._asdict() for pair in pairs],
    }


def _diagnosis(fitted: "jaxfm.Fitted", X: Any) -> str:
    if X is None and fitted.probes is None:
        return "Pass --data, as this model records no training rows."
    try:
        return str(jaxfm.diagnose(fitted, X))
    except ValueError as reason:
        return str(reason)


def _save_plots(fitted: "jaxfm.Fitted", X: Any, y: Any, folder: Path) -> None:
    """Each plot knows what it needs, and says so if the model lacks it."""
    plot = jaxfm.plot
    pictures: dict[str, Callable[[jaxfm.Fitted], Any]] = {
        "learning_curve": plot.learning_curve,
        "traces": partial(plot.traces, X=X),
        "field_strength": plot.field_strength,
        "embeddings": plot.embeddings,
    }
    if X is not None:
        pictures["calibration"] = partial(plot.calibration, X=X, y=y)
    for name, draw in pictures.items():
        try:
            figure = draw(fitted)
        except ValueError as reason:
            output.say(f"Skipped: {in_flags(str(reason))}")
            continue
        figure.savefig(path := folder / f"{name}.png", dpi=150)
        output.say(f"Saved {click.format_filename(path)}")
