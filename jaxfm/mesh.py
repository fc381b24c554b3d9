"""Rows spread over the devices of a mesh. Every function takes None for no mesh, and then does the least."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

AXIS = "jaxfm_rows"
Tree = TypeVar("Tree")


def read_mesh(mesh: Any) -> Mesh | None:
    """A user's mesh as one axis, process after process. An explicit axis would refuse `table[index]`."""
    if mesh is None:
        return None
    if not isinstance(mesh, Mesh) or mesh.empty:
        raise TypeError(
            f"mesh must be a jax.sharding.Mesh, such as jax.make_mesh((jax.device_count(),), ('rows',)), "
            f"not {mesh!r}."
        )
    return _flat(sorted(mesh.devices.flat, key=lambda device: device.process_index))


def local(mesh: Mesh | None) -> Mesh | None:
    """This process's devices alone."""
    if mesh is not None and not mesh.local_devices:
        raise ValueError(f"The mesh has no device of process {jax.process_index()}.")
    return mesh and _flat(mesh.local_devices)


def n_local(mesh: Mesh | None) -> int:
    return 1 if mesh is None else len(mesh.local_devices)


def divided(mesh: Mesh, count: int) -> list[Mesh]:
    return [_flat(devices) for devices in mesh.devices.reshape(count, -1)]


def shard(mesh: Mesh | None, tree: Tree, axis: int = 0) -> Tree:
    """This process's part of each array, divided evenly along `axis` among its devices."""
    if mesh is None:
        return jax.device_put(tree)
    sharding = NamedSharding(mesh, PartitionSpec(*[None] * axis, AXIS))
    return jax.tree.map(partial(jax.make_array_from_process_local_data, sharding), tree)


def place(mesh: Mesh | None, tree: Tree, like: Any = None) -> Tree:
    """Whole arrays on the mesh: divided if they or `like` already are, or else a copy on each device."""
    if mesh is None:
        return jax.device_put(tree)

    def placed(array: Any, model: Any) -> jax.Array:
        sharding = NamedSharding(mesh, _spec(model))
        if isinstance(array, jax.Array) and array.sharding == sharding:
            return array
        if sharding.is_fully_addressable:
            return jax.device_put(array, sharding)
        # Across processes, device_put would first send the whole array around to compare it.
        return jax.make_array_from_callback(np.shape(array), sharding, np.asarray(array).__getitem__)

    return jax.tree.map(placed, tree, tree if like is None else like)


def replicated(mesh: Mesh | None, tree: Tree) -> Tree:
    """Inside compiled code, all of each array on every device."""
    return (
        tree if mesh is None else jax.lax.with_sharding_constraint(tree, NamedSharding(mesh, PartitionSpec()))
    )


def over_devices(sums: Tree) -> Tree:
    """Sums over one device's rows become sums over all rows. Outside `on_each_device` they are already."""
    return jax.lax.psum(sums, AXIS) if AXIS in jax.sharding.get_abstract_mesh().manual_axes else sums


def sum_rows(values: jax.Array) -> jax.Array:
    """Over the last axis, and the devices."""
    return over_devices(values.sum(-1))


def on_each_device(mesh: Mesh | None, step: Callable, *settings: Any) -> Callable:
    """`step(*settings, key, state, data)` as a function of the last three, on the mesh that holds `data`."""
    if mesh is None:
        return partial(step, *settings)

    def mapped(key: jax.Array, state: Any, data: Any) -> Any:
        arrays = jax.tree.leaves((state, data))
        return _mapped(step, settings, arrays[-1].sharding.mesh, tuple(map(_spec, arrays)), key, state, data)

    return mapped


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _mapped(
    step: Callable, settings: tuple, mesh: Mesh, specs: tuple, key: jax.Array, state: Any, data: Any
) -> Any:
    of_state, of_data = jax.tree.unflatten(jax.tree.structure((state, data)), specs)
    # Devices loop over unequal numbers of chunks, which the check of varying axes cannot follow.
    return jax.shard_map(
        partial(step, *settings),
        mesh=mesh,
        in_specs=(PartitionSpec(), of_state, of_data),
        out_specs=(of_state, PartitionSpec()),
        check_vma=False,
    )(key, state, data)


def _spec(array: Any) -> PartitionSpec:
    return getattr(getattr(array, "sharding", None), "spec", PartitionSpec())


def _flat(devices: Any) -> Mesh:
    return Mesh(np.array(devices), (AXIS,), axis_types=(AxisType.Auto,))
