"""What the processes of a mesh tell each other on the host, over JAX's own collectives.

Every process must make the same calls in the same order. With one process they return at once.
"""

import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import jax
import numpy as np
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh

_OPENING = 256  # bytes that go along with a message's length, so that most take one exchange


class ProcessError(RuntimeError):
    """Another process of the fit has failed, or is gone."""


def is_shared(mesh: Mesh | None) -> bool:
    return mesh is not None and mesh.is_multi_process


def check_mesh(mesh: Mesh | None) -> None:
    if mesh is None or len(mesh.local_devices) == mesh.size:
        return
    counts = np.bincount(
        [device.process_index for device in mesh.devices.flat], minlength=jax.process_count()
    )
    if np.ptp(counts):
        raise ValueError(f"A mesh across processes needs as many devices from each, not {counts.tolist()}.")


def gather_bytes(mesh: Mesh | None, message: bytes, is_failure: bool = False) -> list[bytes]:
    """Each process's message. If another's is of a failure, that is raised."""
    if not is_shared(mesh):
        return [message]
    header = np.array([len(message), is_failure], "<i8").tobytes()
    openings = _exchange(header + message[:_OPENING], len(header) + _OPENING)
    lengths, failures = np.array([np.frombuffer(each, "<i8", 2) for each in openings]).T
    rows = [each[len(header) :] for each in openings]
    if (longest := int(lengths.max())) > _OPENING:
        rows = _exchange(message, 1 << longest.bit_length())  # each size is compiled for
    messages = [row[:length] for row, length in zip(rows, lengths, strict=True)]
    if failures.any() and not is_failure:
        raise ProcessError(f"Process {failures.argmax()} failed with {messages[failures.argmax()].decode()}")
    return messages


def gather(mesh: Mesh | None, values: Any) -> list[np.ndarray]:
    """Each process's array. They travel as bytes, so they may differ in length, and stay 64 bits wide."""
    if not is_shared(mesh):
        return [np.asarray(values)]
    np.save(file := io.BytesIO(), values, allow_pickle=False)
    return [np.load(io.BytesIO(each)) for each in gather_bytes(mesh, file.getvalue())]


def total(mesh: Mesh | None, values: Any) -> Any:
    return np.sum(gather(mesh, values), axis=0) if is_shared(mesh) else values


def largest(mesh: Mesh | None, size: Any) -> int:
    return int(np.max(gather(mesh, size)))


def meet(mesh: Mesh | None) -> None:
    """Wait for the others, and hear of their errors. It must come before compiled code that needs them."""
    gather_bytes(mesh, b"")


def number(mesh: Mesh | None) -> int:
    return jax.process_index() if is_shared(mesh) else 0


def to_host(tree: Any) -> Any:
    """Arrays of a mesh, whole, in every process."""

    def fetched(array: Any) -> np.ndarray:
        is_here = not isinstance(array, jax.Array) or array.is_fully_addressable or array.is_fully_replicated
        return np.asarray(array) if is_here else process_allgather(array, tiled=True)

    return jax.tree.map(fetched, tree)


@contextmanager
def together(mesh: Mesh | None) -> Iterator[None]:
    """An error in one process is raised in the others at their next exchange, or they would wait for ever."""
    if not is_shared(mesh):
        yield
        return
    try:
        yield
        meet(mesh)
    except ProcessError:
        raise
    except BaseException as error:
        if _is_of_a_collective(error):
            raise ProcessError(
                "The connection to another process of this fit is lost. Start them all again; with "
                f"checkpoint= they go on where they were. JAX reports: {error}"
            ) from error
        with suppress(jax.errors.JaxRuntimeError, ValueError):
            gather_bytes(mesh, f"{type(error).__name__}: {error}".encode(), is_failure=True)
        raise


def _exchange(message: bytes, size: int) -> list[bytes]:
    return [row.tobytes() for row in process_allgather(np.frombuffer(message.ljust(size), np.uint8))]


def _is_of_a_collective(error: BaseException) -> bool:
    """JAX raises some of Gloo's errors as a plain ValueError."""
    return isinstance(error, jax.errors.JaxRuntimeError | ValueError) and any(
        word in str(error) for word in ("Gloo", "gloo/", "NCCL", "UNAVAILABLE:")
    )
