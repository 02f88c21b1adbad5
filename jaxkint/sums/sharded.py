"""Rows shared out among the devices of a mesh, on one host or on several."""

from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import Mesh, PartitionSpec

from jaxkint.numerics import pad_rows


def across_devices(function: Callable, mesh: Mesh, rows: Any, *shared: Any) -> Any:
    """``function(rows, *shared)``, where each device takes some rows and all get every result."""
    if not isinstance(mesh, Mesh):
        raise TypeError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh; got {mesh!r}.")
    count = len(jax.tree.leaves(rows)[0])
    rows = jax.tree.map(lambda a: pad_rows(a, -(-count // mesh.size) * mesh.size), rows)

    def on_one_device(some_rows: Any, *shared: Any) -> Any:
        return jax.lax.all_gather(function(some_rows, *shared), "rows", tiled=True)

    # One axis over all of the devices, whatever the names and types of the caller's axes.
    results = jax.shard_map(
        on_one_device,
        mesh=Mesh(mesh.devices.ravel(), ("rows",)),
        in_specs=(PartitionSpec("rows"), *[PartitionSpec()] * len(shared)),
        out_specs=PartitionSpec(),
        check_vma=False,
    )(rows, *shared)
    return jax.tree.map(lambda a: a[:count], results)
