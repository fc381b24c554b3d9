"""A running fit as one safetensors file. docs/checkpoints.md describes it."""

import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors
from jax.sharding import Mesh

from jaxfm import processes
from jaxfm.workflow.atomic import clear_drafts, write_whole

FORMAT = 1
_KEY = "jaxfm_checkpoint"
_WORK_FOR_EACH_WRITE = 20  # times as long as the last write took


class Checkpoint:
    """Making one refuses a file at `path` that is anything but a checkpoint of the same fit.

    Args:
        identity: a value for everything that the result depends on. Lists of numbers need only be close.
    """

    def __init__(self, path: str | os.PathLike[str], identity: dict[str, Any], mesh: Mesh | None) -> None:
        self.path, self._identity, self._mesh = path, identity, mesh
        self._due = 0.0
        self.step: int = 0
        self.notes: dict[str, Any] = {}
        if not Path(path).parent.is_dir():
            raise FileNotFoundError(f"Cannot keep a checkpoint at {path}: its folder does not exist.")
        if os.path.isdir(path):
            raise IsADirectoryError(f"Cannot keep a checkpoint at {path}: it is a folder. Name a file in it.")
        if os.path.exists(path) and os.path.getsize(path):
            self._adopt()
        if processes.number(mesh) == 0:
            clear_drafts(path)
        if np.ptp(processes.gather(mesh, self.step)):
            raise ValueError(
                f"The processes see different files at {path}. Put it on a disk that they share."
            )

    @property
    def exists(self) -> bool:
        return self.step > 0

    def is_due(self) -> bool:
        return bool(processes.gather(self._mesh, time.monotonic() >= self._due)[0])

    def write(self, step: int, notes: dict[str, Any], trees: dict[str, Any], trace: dict[str, Any]) -> None:
        if step <= self.step:
            return
        started = time.monotonic()
        arrays = _named(processes.to_host(jax.tree.map(_as_numbers, trees | {"trace": trace})))
        meta = {"format": FORMAT, "identity": self._identity, "step": step, "notes": notes}
        if processes.number(self._mesh) == 0:
            write_whole(self.path, arrays, {_KEY: json.dumps(meta | {"trace": list(trace)})})
        self.step, now = step, time.monotonic()
        self._due = now + _WORK_FOR_EACH_WRITE * (now - started)

    def read(self, group: str, like: Any) -> Any:
        """A pytree that was written under this name, which must have the shapes of `like`."""
        with self._opened() as file:
            saved, leaves = set(file.keys()), []
            for name, model in _named({group: like}).items():
                array = file.get_tensor(name) if name in saved else None
                if array is None or array.shape != np.shape(_as_numbers(model)):
                    raise self._refusal(f"is of other settings: its {name} does not fit this solver")
                leaves.append(
                    jax.random.wrap_key_data(array, impl=jax.random.key_impl(model))
                    if _is_key(model)
                    else array
                )
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    def trace(self) -> dict[str, list[float]]:
        with self._opened() as file:
            names = json.loads(file.metadata()[_KEY])["trace"]
            return {name: file.get_tensor(f"trace/{name}").tolist() for name in names}

    def _adopt(self) -> None:
        with self._opened() as file:
            text = (file.metadata() or {}).get(_KEY)
        if text is None:
            raise self._refusal("is not a checkpoint")
        meta = json.loads(text)
        if meta["format"] > FORMAT:
            raise self._refusal(f"has the newer format {meta['format']}, and this jaxfm reads up to {FORMAT}")
        # A setting that a later release adds is not in the file, and its default does what was done.
        for name, saved in meta["identity"].items():
            if not _is_same(saved, given := self._identity.get(name)):
                change = f" was {saved}, and is now {given}" if isinstance(saved, str) else " changed"
                raise self._refusal(f"is a checkpoint of other data or settings: the {name}{change}")
        self.step, self.notes = meta["step"], meta["notes"]

    @contextmanager
    def _opened(self) -> Iterator[Any]:
        try:
            with safetensors.safe_open(self.path, "np") as file:
                yield file
        except safetensors.SafetensorError as error:
            raise self._refusal(f"is not a checkpoint, or is damaged ({error})") from error

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"{self.path} {reason}. It is left as it is: remove it, or name another path.")


def _named(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="/"): leaf for path, leaf in leaves}


def _is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def _as_numbers(array: Any) -> Any:
    """An optimiser's state may hold a random key."""
    return jax.random.key_data(array) if _is_key(array) else array


def _is_same(saved: Any, given: Any) -> bool:
    if isinstance(saved, list) and isinstance(given, list):
        return len(saved) == len(given) and np.allclose(saved, given, rtol=1e-4, atol=0, equal_nan=True)
    return saved == given
