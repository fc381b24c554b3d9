"""Writing a safetensors file so that a reader finds the old one or the new one, and never a part."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from jaxtyping import ArrayLike


def write_whole(
    path: str | os.PathLike[str],
    arrays: Mapping[str, ArrayLike],
    metadata: dict[str, str],
) -> None:
    """A file already at `path` keeps its permissions, and a link still points to it."""
    final = Path(os.path.realpath(path))
    if final.exists() and not final.is_file():
        raise OSError(f"Cannot save to {path}: it is not a regular file.")
    # safetensors scrambles arrays that are not C-ordered.
    ordered = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    try:
        with tempfile.TemporaryDirectory(prefix=_prefix(final), dir=final.parent) as folder:
            (draft := Path(folder, "draft")).touch()
            mode = (final if final.exists() else draft).stat().st_mode
            safetensors.numpy.save_file(ordered, draft, metadata)
            with draft.open("rb+") as written:
                os.fsync(written.fileno())
            draft.chmod(mode)
            draft.replace(final)
    except OSError as error:
        raise type(error)(f"Cannot save to {path}: {error.strerror or error}") from error
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot save to {path}: {error}") from error


def clear_drafts(path: str | os.PathLike[str]) -> None:
    """Remove what writes to `path` left when they were killed."""
    final = Path(os.path.realpath(path))
    for folder in final.parent.glob(f"{_prefix(final)}*"):
        shutil.rmtree(folder)


def _prefix(final: Path) -> str:
    """Short, as the file's own name may be as long as a name can be."""
    return f".jaxfm-draft-{hashlib.sha256(os.fsencode(final.name)).hexdigest()[:16]}-"
