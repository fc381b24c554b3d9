"""Writing a safetensors file so that a reader finds the old one or the new one, and never a part."""

import os
import secrets
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import safetensors.numpy
from jaxtyping import ArrayLike


def write_whole(
    path: str | os.PathLike[str],
    arrays: Mapping[str, ArrayLike],
    metadata: dict[str, str],
    drafts: Path | None = None,
) -> None:
    """A file already at `path` keeps its permissions, and a link still points to it."""
    final = Path(os.path.realpath(path))
    if final.exists() and not final.is_file():
        raise OSError(f"Cannot save to {path}: it is not a regular file.")
    # safetensors scrambles arrays that are not C-ordered.
    ordered = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    draft = (drafts or final.parent) / f".jaxfm-{secrets.token_hex(8)}.tmp"
    try:
        draft.touch(exist_ok=False)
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
    finally:
        if draft.exists():
            draft.unlink()
