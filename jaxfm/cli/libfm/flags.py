"""The flags of libFM, and which go together."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import click

from jaxfm.cli.options import INPUT, OUTPUT, quiet_option

_PREFIX = click.Path(path_type=Path)


@dataclass(frozen=True)
class Flags:
    task: str
    train: Path
    test: Path
    method: str
    dim: list[int]
    iter: int
    init_stdev: float
    regular: list[float]
    learn_rate: float | None
    validation: Path | None
    meta: Path | None
    relation: list[Path]
    out: Path | None
    rlog: Path | None
    save_model: Path | None
    load_model: Path | None
    seed: int
    verbosity: int
    quiet: bool

    def __post_init__(self) -> None:
        for is_wrong, message in (
            (len(self.dim) != 3, "-dim takes three numbers, such as 1,1,8"),
            (not any(self.dim[1:]), "-dim needs linear weights or a rank above 0"),
            (self.is_stochastic and not self.learn_rate, f"-method {self.method} needs -learn_rate above 0"),
            (self.is_stochastic and self.relation, "-relation needs -method als or mcmc"),
            (self.method == "sgda" and not self.validation, "-method sgda needs -validation"),
            (not (self.iter or self.load_model), "-iter 0 needs -load_model"),
        ):
            if is_wrong:
                raise click.UsageError(message)

    @property
    def is_stochastic(self) -> bool:
        return self.method in ("sgd", "sgda")

    @property
    def has_text_model(self) -> bool:
        """Whether libFM's model format can hold the result."""
        return self.method != "mcmc" and not self.relation


class _Amount(click.ParamType):
    """A number from 0. Click's own range lets NaN through."""

    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        if not 0 <= (number := click.FLOAT.convert(value, param, ctx)) < 1e30:
            self.fail(f"{value} is not a number from 0", param, ctx)
        return number


class _Strict(click.Command):
    """Click would let a repeated flag win, and read an unknown one letter by letter."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        known = {name for option in self.get_params(ctx) for name in option.opts}
        seen = set()
        for flag in (word.partition("=")[0] for word in args if re.match("--?[A-Za-z]", word)):
            if flag not in known:
                raise click.NoSuchOption(flag)
            if flag.lstrip("-") in seen:
                raise click.UsageError(f"{flag} is given twice")
            seen.add(flag.lstrip("-"))
        return super().parse_args(ctx, args)


def _flag(name: str, kind: Any, help: str, **settings: Any) -> Any:
    return click.option(f"-{name}", f"--{name}", type=kind, help=help, show_default=True, **settings)


def _list_flag(name: str, kind: click.ParamType, help: str, **settings: Any) -> Any:
    def split(context: click.Context, option: click.Parameter, value: str | None) -> list[Any]:
        return [kind.convert(part, option, context) for part in re.split("[,;]", value or "") if part]

    return _flag(name, str, help, callback=split, metavar="LIST", **settings)


@click.command(
    cls=_Strict, no_args_is_help=True, context_settings={"help_option_names": ["-h", "-help", "--help"]}
)
@_flag("task", click.Choice(["r", "c"]), "Regression or classification.", required=True)
@_flag("train", _PREFIX, "A text file, or the prefix of binary files.", required=True)
@_flag("test", _PREFIX, "The rows to predict, likewise.", required=True)
@_flag("method", click.Choice(["sgd", "sgda", "als", "mcmc"]), "The solver.", default="mcmc")
@_list_flag("dim", click.IntRange(min=0), "Bias on or off, linear on or off, rank.", default="1,1,8")
@_flag("iter", click.IntRange(min=0), "Epochs or sweeps; 0 only predicts.", default=100, metavar="N")
@_flag("init_stdev", _Amount(), "The spread of the first factors.", default=0.1)
@_list_flag("regular", _Amount(), "One penalty, or bias,linear,factors, or those by group.", default="0")
@_flag("learn_rate", _Amount(), "sgd, sgda: the step size.")
@_flag("validation", _PREFIX, "sgda: the rows on which to choose the penalties.")
@_flag("meta", INPUT, "A group for each feature, from 0.")
@_list_flag("relation", _PREFIX, "als, mcmc: the prefixes of relation blocks.")
@_flag("out", OUTPUT, "Where to write a prediction for each test row.")
@_flag("rlog", OUTPUT, "Where to write each iteration's figures, separated by tabs.")
@_flag("save_model", OUTPUT, "Where to save the model.")
@_flag("load_model", INPUT, "A model to start from.")
@_flag("cache_size", str, "Has no effect: the data is held in memory.", expose_value=False)
@_flag("seed", int, "The random seed.", default=0)
@_flag("verbosity", int, "Above 0, print the model's summary too.", default=0)
@quiet_option(expose_value=True)
def libfm(**flags: Any) -> None:
    """Fit and predict with the flags, files and output of libFM.

    \b
    Examples:
      jaxfm libfm -task r -train train.libfm -test test.libfm -dim 1,1,8 -out predictions.txt
      jaxfm libfm -task c -train train.libfm -test test.libfm -method sgd -learn_rate 0.02 \\
        -regular 0,0.01,0.01 -save_model sgd.model
    """
    checked = Flags(**flags)
    from jaxfm.cli.libfm.run import run

    run(checked)
