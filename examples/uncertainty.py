"""What a posterior adds to a prediction: convergence checks, intervals, and which features interact.

python examples/uncertainty.py
"""

import jaxfm
from jaxfm.cli.demo import flights

train, test = flights()
ids = ["carrier", "origin", "dest", "day", "hour"]
fitted = jaxfm.fit(
    train.select([*ids, "late"]),
    "late",
    categorical=ids,
    model=jaxfm.FM(rank=4),
    solver=jaxfm.Gibbs(chains=4),
)
print(f"test AUC {jaxfm.evaluate(fitted, test)['auc']:.3f}\n")

print("Do the chains agree?")
print(jaxfm.diagnose(fitted))

# One flight under three carriers. The last was never seen, and its interval is wider for that.
print("\nThe chance of arriving late in Atlanta from LaGuardia, on the 24th at 17:00:")
flight = {"origin": "LGA", "dest": "ATL", "day": 24, "hour": 17}
carriers = ["DL", "MQ", "new"]
rows = {"carrier": carriers} | {name: [value] * len(carriers) for name, value in flight.items()}
chances, (lows, highs) = jaxfm.predict(fitted, rows), jaxfm.interval(fitted, rows, level=0.9)
for carrier, chance, low, high in zip(carriers, chances, lows, highs, strict=True):
    print(f"{carrier}: {chance:.2f}, 90% interval {low:.2f} to {high:.2f}")

print("\nThe strongest pairs, on the probit scale:")
print(jaxfm.interactions(fitted, k=8))
