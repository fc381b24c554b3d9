"""One run: read, fit or only predict, and write."""

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

import click

import jaxfm
from jaxfm import L2, SGD, Fitted, FMParams
from jaxfm.cli import output
from jaxfm.cli.libfm import models, settings
from jaxfm.cli.libfm.data import Data, read_data
from jaxfm.cli.libfm.flags import Flags
from jaxfm.cli.libfm.report import Report, Values, figures


def run(flags: Flags) -> None:
    loaded = models.load_model(flags.load_model, flags) if flags.load_model else None
    data = read_data(flags, len(loaded.linear) if isinstance(loaded, FMParams) else 0)
    models.check_width(flags, data, loaded)
    _check_outputs(flags, data)
    if flags.iter:
        fitted, prediction = _fit(flags, data, loaded)
    else:
        assert loaded is not None
        fitted = (
            loaded if isinstance(loaded, Fitted) else jaxfm.from_params(loaded, task=settings.task_of(flags))
        )
        prediction = jaxfm.predict(fitted, data.test.X)
        if flags.task == "r" and fitted is not loaded:  # libFM's file does not hold the training range
            prediction = prediction.clip(data.train.y.min(), data.train.y.max())
    click.echo(f"Final\tTest={next(iter(figures(flags.task, prediction, data.test.y).values())):g}")
    if flags.verbosity > 0:
        output.say(repr(fitted), err=True)
    if flags.out:
        output.write_whole(["".join(map("{:g}\n".format, prediction.tolist())).encode()], flags.out)
    if flags.save_model:
        models.save_model(fitted, flags.save_model, flags)


def _check_outputs(flags: Flags, data: Data) -> None:
    outputs = {"-out": flags.out, "-rlog": flags.rlog, "-save_model": flags.save_model}
    earlier: list[Path] = []
    for flag, path in outputs.items():
        if path and not output.is_stream(path):
            # A run may go on from a model, and save over it.
            model = None if flag == "-save_model" else flags.load_model
            output.check_destination(path, [*data.sources, model], flag, earlier)
            earlier.append(path)


def _fit(flags: Flags, data: Data, loaded: Fitted | FMParams | None) -> tuple[Fitted, Values]:
    encoder = jaxfm.encoder(data.train.X, columns=data.columns, fields=data.fields)
    solver = settings.solver_of(flags, data, encoder.field_names)
    fit = partial(
        jaxfm.fit,
        *data.train,
        model=settings.model_of(flags),
        task=settings.task_of(flags),
        columns=data.columns,
        fields=data.fields,
        key=flags.seed % 2**64,
        start=models.first_weights(flags, encoder, loaded),
        progress=False,
    )
    if (validation := data.validation) and isinstance(descent := solver, SGD):

        def loss_of(l2: L2) -> float:
            try:
                found = jaxfm.evaluate(fit(solver=replace(descent, l2=l2)), *validation)
            except FloatingPointError:
                return math.inf
            return found["rmse" if flags.task == "r" else "log_loss"]

        l2 = settings.choose_penalty(loss_of)
        click.echo(f"Chosen on the validation rows: -regular {l2.bias:g},{l2.linear},{l2.factors}")
        solver = replace(descent, l2=l2)
    with flags.rlog.open("w") if flags.rlog else nullcontext() as log:
        report = Report(flags.task, data, settings.warmup_of(flags), log, flags.quiet)
        try:
            return fit(solver=solver, watch=report), report.prediction
        except FloatingPointError:
            advice = "lower -learn_rate" if flags.is_stochastic else "scale the features and the target"
            raise FloatingPointError(f"The fit diverged in iteration {report.iteration}: {advice}") from None
