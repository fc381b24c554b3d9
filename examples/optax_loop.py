"""Your own optax loop over `jaxfm.score`, training one model for each penalty at once with `vmap`.

python examples/optax_loop.py
"""

import jax
import jax.numpy as jnp
import optax

import jaxfm
from jaxfm.cli.demo import flights

train, test = flights()
ids = train.drop_columns("late")
encoder = jaxfm.encoder(ids, categorical=ids.column_names)
rows, late = jaxfm.encode(encoder, ids), jnp.asarray(train["late"].to_numpy(), float)
fitting, validation = slice(0, None, 2), slice(1, None, 2)
optimizer = optax.adam(0.05)


def log_loss(params: jaxfm.FMParams, part: slice) -> jax.Array:
    scores = jax.vmap(jaxfm.score, (None, 0))(params, jaxfm.Rows(rows.index[part], rows.value[part]))
    return optax.sigmoid_binary_cross_entropy(scores, late[part]).mean()


def train_one(penalty: jax.Array) -> tuple[jaxfm.FMParams, jax.Array]:
    def objective(params: jaxfm.FMParams) -> jax.Array:
        return log_loss(params, fitting) + penalty * ((params.linear**2).sum() + (params.factors**2).sum())

    def step(_: int, carry: tuple) -> tuple:
        params, state = carry
        updates, state = optimizer.update(jax.grad(objective)(params), state)
        return optax.apply_updates(params, updates), state

    params = jaxfm.init(jax.random.key(0), jaxfm.FM(rank=4), encoder.n_features)
    params, _ = jax.lax.fori_loop(0, 60, step, (params, optimizer.init(params)))
    return params, log_loss(params, validation)


penalties = jnp.array([1e-5, 1e-4, 5e-4, 2e-3, 1e-2])
models, losses = jax.jit(jax.vmap(train_one))(penalties)
for penalty, loss in zip(penalties, losses, strict=True):
    print(f"penalty {penalty:.0e}: validation log loss {loss:.4f}")

# `from_params` gives your own parameters `predict`, `evaluate` and `save`.
best = jax.tree.map(lambda part: part[losses.argmin()], models)
fitted = jaxfm.from_params(best, encoder, task=jaxfm.Binary())
print(f"test AUC {jaxfm.evaluate(fitted, test, 'late')['auc']:.3f}")
