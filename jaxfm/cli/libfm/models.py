"""The weights that a run starts from, and the model that it saves."""

from pathlib import Path

import click
import numpy as np

import jaxfm
from jaxfm import Encoder, Fitted, FMParams
from jaxfm.cli import output
from jaxfm.cli.libfm.data import Data
from jaxfm.cli.libfm.flags import Flags
from jaxfm.cli.libfm.settings import task_of
from jaxfm.data.matrix_code import MatrixCode
from jaxfm.io.libfm_model import model_text, read_libfm_model

_MOST_AS_TEXT = 2**28  # numbers, which make about 3 GB


def load_model(path: Path, flags: Flags) -> Fitted | FMParams:
    """A model in either format, if it suits the flags."""
    with path.open("rb") as file:
        is_ours = file.read(9)[8:] == b"{"
    model = jaxfm.load(path) if is_ours else read_libfm_model(path)
    params = model.params if isinstance(model, Fitted) else model
    if (rank := params.factors.shape[-1]) != flags.dim[2]:
        raise ValueError(f"{path} has rank {rank}, but -dim asks for {flags.dim[2]}")
    if any(np.any(part) and not is_on for part, is_on in zip(params[:2], flags.dim, strict=False)):
        raise ValueError(f"{path} has a bias or linear weights that -dim turns off")
    if isinstance(model, Fitted) and type(model.task) is not type(task_of(flags)):
        raise ValueError(f"{path} was not fitted for -task {flags.task}")
    if bool(flags.relation) != (isinstance(model, Fitted) and bool(model.encoder.kinds)):
        raise ValueError(f"{path} was not saved by jaxfm with the same -relation")
    return model


def check_width(flags: Flags, data: Data, loaded: Fitted | FMParams | None) -> None:
    """A libFM model has a line for every id up to the largest."""
    width = data.train.X.shape[1]
    if isinstance(loaded, FMParams) and len(loaded.linear) < width:
        raise ValueError(
            f"{flags.load_model} has {len(loaded.linear):,} features, but the data has {width:,}"
        )
    if flags.save_model and flags.has_text_model and width * (flags.dim[2] + 1) > _MOST_AS_TEXT:
        raise click.UsageError(f"-save_model cannot write {width:,} features as text: number them from 0")


def first_weights(flags: Flags, encoder: Encoder, loaded: Fitted | FMParams | None) -> Fitted | FMParams:
    if isinstance(loaded, FMParams):
        assert isinstance(encoder.code, MatrixCode)
        return FMParams(loaded.bias, *(part[encoder.code.columns] for part in loaded[1:]))
    if loaded:
        return loaded
    shape = encoder.n_features, flags.dim[2]
    factors = flags.init_stdev * np.random.default_rng(flags.seed % 2**64).standard_normal(shape, np.float32)
    return FMParams._make((np.zeros(()), np.zeros(encoder.n_features), factors))


def save_model(fitted: Fitted, path: Path, flags: Flags) -> None:
    if fitted.is_posterior or not flags.has_text_model:
        jaxfm.save(fitted, path)
        return
    code = fitted.encoder.code
    (bias, *tables) = jaxfm.to_params(fitted)
    assert isinstance(code, MatrixCode)
    # The encoder drops the unused columns of a very wide matrix.
    whole = [np.zeros((code.width, *table.shape[1:]), np.float32) for table in tables]
    for wide, table in zip(whole, tables, strict=True):
        wide[code.columns] = table
    text = model_text(FMParams._make((bias, *whole)), bool(flags.dim[0]), bool(flags.dim[1]))
    output.write_whole([text.encode()], path)
