"""Predictions on four virtual devices equal those on one. JAX counts devices once, hence the subprocess."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from numpy.testing import assert_allclose
from scipy import sparse
from tiny import X, Y, take

import jaxfm
from jaxfm.workflow import beliefs


def test_four_devices_predict_as_one_does():
    devices = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
    done = subprocess.run(
        [sys.executable, __file__], env=os.environ | devices, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_only_a_mesh_is_taken():
    with pytest.raises(TypeError, match=r"mesh must be a jax\.sharding\.Mesh"):
        jaxfm.predict(jaxfm.from_params(jaxfm.FMParams(0.0, [1.0], [[1.0]])), [[1.0]], mesh=jax.devices())


def compare(function, mesh, *arguments, **options):
    found, expected = function(*arguments, mesh=mesh, **options), function(*arguments, **options)
    assert_allclose(*(np.array(jax.tree.leaves(each), float) for each in (found, expected)), atol=2e-5)


def main():
    grid, three = jax.make_mesh((2, 2), ("a", "b")), Mesh(np.array(jax.devices()[1:]), ("x",))
    rng, encoder = np.random.default_rng(0), jaxfm.encoder(X, categorical=["user", "item"])
    draws = jaxfm.FMParams(*(rng.normal(size=shape) / 2 for shape in [(4,), (4, 15), (4, 15, 2)]))
    posterior = jaxfm.from_params(draws, encoder, jaxfm.Binary())
    # Seven chunks, so that the devices' second turn is not full.
    rows = take(X, slice(100))
    outputs, summarise_chunks = [], beliefs.summarise_chunks
    beliefs.summarise_chunks = lambda *parts: outputs.append(summarise_chunks(*parts)) or outputs[-1]
    for function in (jaxfm.predict_draws, jaxfm.probabilities, jaxfm.interval):
        compare(function, grid, posterior, rows)
    assert [shard.data.shape for shard in outputs[0].addressable_shards] == [(4, 16)] * 4
    assert jaxfm.predict_draws(posterior, take(rows, slice(0)), mesh=grid).shape == (4, 0)
    compare(jaxfm.evaluate, grid, posterior, rows, Y["liked"][:100])
    compare(jaxfm.predict, grid, posterior, rows | {"user": np.append(99, rows["user"][1:])})
    queries, exclude = {"user": [0, 1, 2, 3, 4], "price": [0.5] * 5}, {"user": [0, 3], "item": [1, 4]}
    compare(jaxfm.recommend, three, posterior, queries, k=5, exclude=exclude)
    with jax.set_mesh(grid):
        found = jaxfm.predict_draws(posterior, rows, mesh=grid)
        items, _ = jaxfm.recommend(posterior, queries, k=5, exclude=exclude, mesh=three)
    assert_allclose(found, jaxfm.predict_draws(posterior, rows), atol=2e-5)
    assert items.tolist() == jaxfm.recommend(posterior, queries, k=5, exclude=exclude)[0].tolist()

    # Rows of very unequal lengths run on from slot to slot.
    x = rng.normal(size=(3000, 100)) * (rng.random((3000, 100)) < 0.03)
    x[::97] = 1
    point = jaxfm.from_params(jaxfm.FMParams(0.0, np.ones(100) / 9, rng.normal(size=(100, 2)) / 9))
    compare(jaxfm.predict, three, point, sparse.csr_array(x))


if __name__ == "__main__":
    main()
