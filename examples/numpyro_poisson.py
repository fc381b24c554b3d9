"""An FM inside your own NumPyro model: how many of a carrier's flights are late each day, as Poisson counts.

python examples/numpyro_poisson.py
"""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive, init_to_median

import jaxfm
from jaxfm.cli.demo import flights

ids = ["carrier", "day"]
train, test = (
    table.group_by(ids, use_threads=False).aggregate([("late", "count"), ("late", "sum")])
    for table in flights()
)
encoder = jaxfm.encoder(train.select(ids), categorical=ids)


def model(rows: jaxfm.Rows, flown: np.ndarray, late: np.ndarray | None = None) -> None:
    params = jaxfm.bayes.prior(jaxfm.FM(rank=2), encoder.n_features, encoder.fields)
    log_rate = jax.vmap(jaxfm.score, (None, 0))(params, rows)
    with numpyro.plate("rows", len(flown)):
        numpyro.sample("late", dist.Poisson(flown * jnp.exp(log_rate)), obs=late)


flown, late = train["late_count"].to_numpy(), train["late_sum"].to_numpy().astype(int)
kernel = NUTS(model, target_accept_prob=0.9, init_strategy=init_to_median)
mcmc = MCMC(kernel, num_warmup=200, num_samples=200, progress_bar=False)
mcmc.run(jax.random.key(0), jaxfm.encode(encoder, train), flown, late)
print(f"divergences {mcmc.get_extra_fields()['diverging'].sum()}")

test_flown, test_late = test["late_count"].to_numpy(), test["late_sum"].to_numpy()
predictive = Predictive(model, mcmc.get_samples())
counts = predictive(jax.random.key(1), jaxfm.encode(encoder, test), test_flown)["late"]
for name, expected in (("FM", counts.mean(0)), ("one rate", test_flown * late.sum() / flown.sum())):
    print(f"{name}: test RMSE {np.sqrt(np.mean((expected - test_late) ** 2)):.3f} late flights")
