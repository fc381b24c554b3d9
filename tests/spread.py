"""Fits to be run on several devices or processes, which JAX fixes at start-up. As a program:

    spread.py FOLDER devices 2,4 CASE...
    spread.py FOLDER process PORT NUMBER CASE...

It leaves each fit's figures in FOLDER, for the tests to compare with those of one device.
"""

import os
import signal
import subprocess
import sys
import warnings
from pathlib import Path

import jax
import numpy as np
import optax

import jaxfm

N_ROWS, FIRST_PART = 3000, 1700
HEARTBEAT = 10


def simulate(n_rows, seed):
    """Sorted by user, so that two processes hold different ids. Only the last rows have gaps."""
    truth, rng = np.random.default_rng(0), np.random.default_rng([2, seed])
    users, items = truth.normal(size=(2, 60)), truth.normal(size=(2, 30))
    user, item = np.sort(rng.integers(60, size=n_rows)), rng.integers(30, size=n_rows)
    price, weight = rng.normal(size=n_rows), rng.integers(1, 4, n_rows)
    rating = 0.5 * (users[0, user] + items[0, item] + price + users[1, user] * items[1, item])
    rating += 0.4 * rng.normal(size=n_rows)
    price = np.where((user > 50) & (item < 5), np.nan, 30 + user / 10 + 5 * price)
    table = {"user": user, "item": np.char.add("film ", item.astype(str)), "price": price}
    table |= {"early": 1.5 * (user < 5), "late": 2.5 * (user > 55), "noise": rng.normal(size=n_rows)}
    table |= {"rating": rating, "liked": rating > 0, "stars": np.digitize(rating, [-0.7, 0, 0.7])}
    tags = [list(map(str, rng.choice(300, 200 if row % 500 == 0 else 3))) for row in range(n_rows)]
    return table | {"weight": weight, "tags": tags}


TRAIN, TEST = simulate(N_ROWS, 0), simulate(500, 1)
IDS, NUMBERS = ["user", "item"], ["price", "early", "late", "noise"]
GIBBS, SGD = jaxfm.Gibbs(warmup=0, draws=4, thin=1), jaxfm.SGD(epochs=3, batch_size=90)
# The columns, the target and the arguments of each.
CASES = {
    "probit": (IDS + NUMBERS, "liked", {"solver": GIBBS}),
    "als": (IDS, "rating", {"solver": jaxfm.ALS(sweeps=5)}),
    "sgd": (IDS + NUMBERS, "liked", {"solver": SGD, "validation": True}),
    "regression": (IDS, "rating", {"solver": GIBBS, "weights": "weight", "validation": True}),
    "chains": (
        IDS,
        "rating",
        {"solver": jaxfm.Gibbs(warmup=0, draws=2, chains=2, thin=1), "validation": True},
    ),
    "ordinal": (IDS, "stars", {"solver": GIBBS, "task": jaxfm.Ordinal(noise_by="user")}),
    "copies": (IDS, "liked", {"solver": GIBBS, "weights": "weight"}),
    "adam": (IDS, "rating", {"solver": jaxfm.SGD(optax.adam(0.01), epochs=3)}),
    "ffm": ([*IDS, "price"], "liked", {"solver": SGD, "model": jaxfm.FFM(2)}),
    "deep": (IDS, "liked", {"solver": SGD, "model": jaxfm.DeepFM(2, hidden=[8], dropout=0)}),
    "implicit": (IDS, None, {"solver": jaxfm.ALS(sweeps=3), "task": jaxfm.Ranking(item="item")}),
    "softmax": (
        IDS,
        None,
        {"solver": jaxfm.SGD(epochs=2), "task": jaxfm.Ranking(item="item"), "validation": True},
    ),
    "long": (IDS + NUMBERS, "rating", {}),
}
IN_ONE_PROCESS = {
    "ragged": ([*IDS, "tags"], "liked", {"solver": GIBBS}),
    "ragged_sgd": ([*IDS, "tags"], "rating", {"solver": SGD}),
    "history": (IDS, "rating", {"solver": GIBBS, "columns": {"user": jaxfm.Id(history="item")}}),
    "dropout": (
        IDS,
        "liked",
        {"solver": jaxfm.SGD(epochs=2), "model": jaxfm.XDeepFM(2, hidden=[8], cin=[2])},
    ),
    "groups": (IDS, "stars", {"solver": jaxfm.SGD(epochs=2), "task": jaxfm.Ranking(group="user")}),
    "stream": (IDS, "rating", {"solver": SGD}),
    "nuts": (
        IDS,
        "rating",
        {"solver": jaxfm.NUTS(100, 100, chains=2, target_accept=0.9), "model": jaxfm.FM(1)},
    ),
}


def fit(case, mesh=None, rows=slice(None), test_rows=slice(None), **more):
    names, target, options = (CASES | IN_ONE_PROCESS)[case]
    names = [*names, *filter(None, [target])]
    options = {"model": jaxfm.FM(3), "categorical": IDS} | options | more
    if options.get("validation"):
        options["validation"] = {name: TEST[name][test_rows] for name in names}, target
    table = {name: TRAIN[name][rows] for name in names + ["weight"] * ("weights" in options)}
    return jaxfm.fit([table] if case == "stream" else table, target, mesh=mesh, **options)


def figures(fitted):
    losses = {name: part for name, part in fitted.trace.items() if name.endswith(("loss", "ndcg"))}
    found = {
        "prediction": jaxfm.predict(fitted, TEST),
        "n_rows": fitted.n_rows,
        "names": fitted.encoder.names,
    }
    return found | losses


def start(folder, *arguments, devices=1):
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)}
    command = [sys.executable, __file__, str(folder), *map(str, arguments)]
    return subprocess.Popen(
        command, env=environment, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True
    )


def held_rows(fitted):
    """The slots that this process holds, which a probit's state shows, and the devices of each chain."""
    states = fitted.ending.states if fitted.ending else ()
    latent = getattr(fitted.state, "latent", None)
    slots = [part.data.size for part in latent.addressable_shards] if latent is not None else []
    return {
        "slots": slots,
        "devices": [sorted(d.id for d in jax.tree.leaves(state)[0].devices()) for state in states],
    }


def on_devices(folder, counts, *cases):
    for count in map(int, counts.split(",")):
        # Any mesh will do: this one has explicit axes, and two of them.
        mesh = jax.make_mesh((count // 2, 2), ("a", "b"), devices=jax.devices()[:count])
        for case in cases:
            with jax.set_mesh(mesh):
                fitted = fit(case, mesh)
            np.savez(folder / f"{case}-{count}", **figures(fitted), **held_rows(fitted))


def as_process(folder, port, number, *cases):
    number, address = int(number), f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=number,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
        heartbeat_timeout_seconds=HEARTBEAT,
    )
    mesh = jax.make_mesh((jax.device_count(),), ("rows",))
    own = (slice(FIRST_PART), slice(200)) if number == 0 else (slice(FIRST_PART, None), slice(200, None))

    def die(figures):
        if number == int(os.environ["DYING"]) and figures["step"] == 2:
            os.kill(os.getpid(), signal.SIGKILL)

    for case in cases:
        if case == "mistakes":
            (folder / f"mistakes-{number}").write_text("\n".join(mistakes(mesh, number, own)))
        elif case == "dying":
            fit("probit", mesh, *own, checkpoint=folder / "checkpoint", callback=die)
        else:
            steps = []
            more = (
                {"checkpoint": folder / "checkpoint", "callback": steps.append} if case == "resumed" else {}
            )
            fitted = fit("probit" if case == "resumed" else case, mesh, *own, **more)
            np.savez(folder / f"{case}-{number}", **figures(fitted), **held_rows(fitted), n_steps=len(steps))


def mistakes(mesh, number, own):
    """Each is made by one process alone, and must end the fit in both."""
    for rows, more in [
        (own[0], {"key": number}),
        (slice(0) if number else own[0], {}),
        (own[0], {"callback": lambda figures: 1 / number}),
    ]:
        try:
            fit("als", mesh, rows, **more)
        except Exception as error:
            yield f"{type(error).__name__}: {error}"


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "NUTS diverged")
    {"devices": on_devices, "process": as_process}[sys.argv[2]](Path(sys.argv[1]), *sys.argv[3:])
