"""Random variates as fixed transforms of standard normal noise.

A sweep draws all its noise in one call. Each further call to `jax.random` would add a third of a second of
compiling, and `jax.random.gamma` a whole second.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Float, PRNGKeyArray, UInt32

_TRIALS = 12  # each fails less than one time in twenty, so all fail less than once in 10¹⁵
GAMMA_NOISE = (3, _TRIALS)
Counters = UInt32[Array, "*#shape"]


def normals(
    key: PRNGKeyArray, rows: UInt32[Array, " slots"], **shapes: tuple[int, ...]
) -> dict[str, Float[Array, "..."]]:
    """Independent standard normal arrays of the named shapes, and under "rows" one for each row number.

    Each is a hash of the key and a counter, so a row gets the same noise on whichever device it lies.
    """
    shapes = shapes | {"rows": rows.shape}
    ends = np.cumsum([math.prod(shape) for shape in shapes.values()])

    def draw() -> Float[Array, " all"]:
        counters = jnp.concatenate([lax.iota("u4", ends[-2]), rows])
        is_row = (lax.iota("u4", ends[-1]) >= np.uint32(ends[-2])).astype("u4")
        return normal_at(key, is_row, counters)

    # A branch that XLA cannot see through, or it would compile the transform again into every consumer.
    drawn = lax.cond(lax.optimization_barrier(True), draw, lambda: jnp.zeros(ends[-1], "f4"))
    parts = jnp.split(drawn, ends[:-1])
    return {name: part.reshape(shape) for (name, shape), part in zip(shapes.items(), parts, strict=True)}


def normal_at(key: PRNGKeyArray, high: Counters, low: Counters) -> Float[Array, "*shape"]:
    return math.sqrt(2) * lax.erf_inv(2 * uniform_at(key, high, low) - 1)


def uniform_at(key: PRNGKeyArray, high: Counters, low: Counters) -> Float[Array, "*shape"]:
    """JAX's own hash, Threefry (Salmon et al. 2011), at any counters and in one pass over memory, not ten."""
    first, second = jax.random.key_data(key)[-2:]
    keys = first, second, first ^ second ^ np.uint32(0x1BD11BDA)
    high, low = high + keys[0], low + keys[1]
    for number in range(1, 6):
        for turn in (13, 15, 26, 6) if number % 2 else (17, 29, 16, 24):
            high = high + low
            low = (low << turn | low >> 32 - turn) ^ high
        high, low = high + keys[number % 3], low + keys[(number + 1) % 3] + number
    return (((high ^ low) >> 9).astype("f4") + 0.5) * 2.0**-23


def exponential(noise: Float[Array, "2 *shape"]) -> Float[Array, "*shape"]:
    """An Exponential(1) variate, which is −log of a uniform one."""
    return 0.5 * (noise[0] ** 2 + noise[1] ** 2)


def walk(
    gain: Callable[[Array, Array], Array],
    start: Float[Array, ""],
    sizes: tuple[float, ...],
    noise: Float[Array, "sizes 3"],
) -> Float[Array, ""]:
    """A Metropolis step of each size on a logarithm, whose log density rises by `gain(new, old)`."""

    def step(current: Array, drawn: tuple[Array, Array]) -> tuple[Array, None]:
        size, normals = drawn
        proposed = current * jnp.exp(size * normals[0])
        return jnp.where(-exponential(normals[1:]) < gain(proposed, current), proposed, current), None

    return lax.scan(step, start, (jnp.array(sizes, "f4"), noise))[0]


def gamma(shape: Float[Array, " n"], noise: Float[Array, "3 trials n"]) -> Float[Array, " n"]:
    """Gamma(shape, 1) variates for shapes of at least 1, by Marsaglia and Tsang's (2000) rejection method."""
    d = shape - 1 / 3
    t = noise[0] / jnp.sqrt(9 * d)
    # Their test, rearranged; for small t its terms cancel in float32, so its series takes over.
    direct = jnp.log1p(t) - t + t**2 / 2 - t**3 / 3
    series = -(t**4) * (1 / 4 - t * (1 / 5 - t * (1 / 6 - t * (1 / 7 - t / 8))))
    accepted = (t > -1) & (-exponential(noise[1:]) < 3 * d * jnp.where(abs(t) < 0.1, series, direct))
    first = jnp.take_along_axis(t, accepted.argmax(0)[None], axis=0, mode="promise_in_bounds")[0]
    return d * (1 + first) ** 3


def gammas(shapes: list[Float[Array, "..."]], noise: Float[Array, "3 trials n"]) -> list[Float[Array, "..."]]:
    """`gamma` for several arrays of shapes, in one compiled kernel."""
    flat, unflatten = ravel_pytree(shapes)
    return unflatten(gamma(flat, noise))
