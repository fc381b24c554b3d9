"""Pictures of a fit. Each function returns a matplotlib `Figure`, without pyplot or a display."""

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from jaxfm.data.table import listing
from jaxfm.tasks import Binary, Ranking, Regression, normal
from jaxfm.tasks.belief import Belief
from jaxfm.workflow.beliefs import batches, summarise
from jaxfm.workflow.convergence import effective_size, rhat
from jaxfm.workflow.diagnose import monitored
from jaxfm.workflow.fitted import Fitted, check_fitted, check_posterior, loss_name
from jaxfm.workflow.inputs import labelled_rows
from jaxfm.workflow.interactions import CentredFactors, Features, field_strengths
from jaxfm.workflow.predict import label_probabilities

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

__all__ = ["calibration", "embeddings", "field_strength", "learning_curve", "traces"]

# Users' names are text, even with a "$" in them.
_PLAIN: dict[str, Any] = {"parse_math": False, "usetex": False}
_LEVELS = np.array([0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99])
_MOST_POINTS, _MOST_PARTNERS, _MOST_LABELS = 3000, 512, 14


def traces(fitted: Fitted, X: Any = None) -> "Figure":
    """Each chain's draws of a typical prediction, of the worst mixed one, and of the noise.

    `X` is as for `diagnose`. Converged chains overlap, and none drifts.
    """
    panels = []
    for name, series in monitored(fitted, X, "traces").items():
        rhats, sizes = rhat(series), effective_size(series)
        order = np.argsort(rhats)
        chosen = {
            "predictions": {
                "score of a typical row": order[len(order) // 2],
                "score of the worst row": order[-1],
            },
            "noise": {"noise standard deviation": 0},
            "cutpoint_gaps": {"worst gap between cut points": order[-1]},
        }[name]
        panels += [
            (f"{title}: R-hat {rhats[at]:.3f}, ESS {sizes[at]:,.0f}", series[..., at])
            for title, at in chosen.items()
        ]
    figure = _figure(8, 0.6 + 1.7 * len(panels))
    for axes, (title, chains) in zip(figure.subplots(len(panels), sharex=True), panels, strict=True):
        lines = axes.plot(chains.T, linewidth=0.8, alpha=0.8)
        axes.set_title(title, loc="left", fontsize="medium")
        axes.margins(x=0)
    axes.set_xlabel("kept draw")
    if 1 < len(lines) <= 8:
        names = [f"chain {number}" for number in range(len(lines))]
        figure.legend(lines, names, loc="outside upper right", ncols=len(lines), frameon=False)
    return figure


def calibration(fitted: Fitted, X: Any, y: Any = None) -> "Figure":
    """How often labels occur against their predicted probability, or intervals cover against their level.

    Use rows that the fit has not seen. `y` is as for `evaluate`. Bars are two standard errors long each way.
    """
    if isinstance(check_fitted(fitted).task, Ranking):
        raise ValueError("calibration needs probabilities or intervals, and a ranking has only scores.")
    matrix, encoded = labelled_rows(fitted, X, y)
    rows, figure = batches(fitted, matrix, encoded), _figure(5.5, 5.5)
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], color="0.6", linestyle="--", linewidth=1)
    if isinstance(fitted.task, Regression):
        check_posterior(fitted, "calibration of a regression")
        if "noise_precision" not in fitted.hyper:
            raise ValueError("calibration of a regression needs 'noise_precision': pass it to from_params.")
        covered = summarise(fitted, rows, _least_level) <= _LEVELS[:, None]
        _plot_shares(axes, _LEVELS, covered.mean(1), len(encoded))
        axes.set(xlabel="level of the interval", ylabel="share of rows inside it")
    else:
        predicted = summarise(fitted, rows, label_probabilities)
        labels = fitted.labels or ()
        happened = encoded == np.arange(len(labels))[:, None]
        curves: dict[str, Any] = {_short(label): code for code, label in enumerate(labels)}
        if isinstance(fitted.task, Binary):
            curves = {_short(labels[1]): 1}
        elif len(labels) > 10:
            curves = {"all": slice(None)}
        drawn = [
            _plot_shares(axes, *_reliability(predicted[at].ravel(), happened[at].ravel()))
            for at in curves.values()
        ]
        legend = axes.legend(drawn, [""] * len(drawn), title="label", frameon=False, loc="upper left")
        for text, name in zip(legend.get_texts(), curves, strict=True):
            text.set(text=name, **_PLAIN)
        axes.set(xlabel="predicted probability", ylabel="share of rows with the label")
    axes.set(xlim=(0, 1.02), ylim=(0, 1.02), title=f"Calibration on {len(encoded):,} rows")
    return figure


def learning_curve(fitted: Fitted) -> "Figure":
    """The training and validation loss at each sweep or epoch, with a sampler's warm-up shaded."""
    trace = check_fitted(fitted).trace
    if "loss" not in trace:
        raise ValueError("learning_curve needs the losses that Gibbs, ALS and SGD record; this fit has none.")
    name, power = loss_name(fitted.task)
    curves = {"loss": "training, one draw" if fitted.is_posterior else "training"}
    if "validation_loss" in trace:
        curves["validation_loss"] = "validation" + ", draws so far" * fitted.is_posterior
    figure = _figure(7, 4)
    axes, steps = figure.subplots(), trace["step"][trace["chain"] == 0]
    for number, (key, label) in enumerate(curves.items()):
        losses = trace[key].reshape(-1, len(steps)).T ** power
        # Validation averages the draws of all chains, and the last to take a step has seen them all.
        losses = losses if key == "loss" else losses[:, -1]
        lines = axes.plot(steps, losses, color=f"C{number}", linewidth=1.2, marker="." * (len(steps) < 30))
        lines[0].set_label(label)
    if "validation_ndcg" in trace:
        right = axes.twinx()
        right.plot(steps, trace["validation_ndcg"], color="C1", linewidth=1.2, label="validation")
        right.set_ylabel("NDCG@10")
    if warmup := getattr(fitted.solver, "warmup", 0):
        axes.axvspan(steps[0] - 1, steps[0] + warmup - 0.5, color="0.92", label="warm-up")
    axes.set(
        xlabel="epoch" if hasattr(fitted.solver, "epochs") else "sweep",
        ylabel=name,
        xlim=(steps[0] - 1, None),
    )
    axes.locator_params(axis="x", integer=True)
    figure.legend(loc="outside upper right", ncols=3, frameon=False)
    return figure


def field_strength(fitted: Fitted) -> "Figure":
    """The root mean square weight of the pairs between each two fields, averaged over the draws."""
    names, draws = field_strengths(fitted)
    strength = np.where(np.tri(len(names), dtype=bool), draws.mean(0), np.nan)
    rows, columns = (np.flatnonzero(np.isfinite(strength).any(axis)) for axis in (1, 0))
    if not len(rows):
        raise ValueError("field_strength needs two features that can share a row, and this fit has none.")
    strength, side = strength[np.ix_(rows, columns)], min(2.5 + 0.55 * len(rows), 11)
    figure = _figure(side + 2, side)
    axes = figure.subplots()
    image = axes.imshow(strength, cmap="Blues", vmin=0)
    figure.colorbar(image, shrink=0.8, label=_unit(fitted))
    tilted: dict[str, Any] = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"}
    axes.set_xticks(range(len(columns)), [_short(names[at]) for at in columns], **tilted, **_PLAIN)
    axes.set_yticks(range(len(rows)), [_short(names[at]) for at in rows], **_PLAIN)
    largest = np.nanmax(strength)
    places = int(2 - np.ceil(np.log10(largest or 1)))
    for row, column in np.argwhere(np.isfinite(strength)) if len(rows) <= 14 else ():
        value = strength[row, column]
        text = f"{value:.{max(places, 0)}f}" if -3 < places < 5 else f"{value:.0e}"
        colour = "white" if value > 0.6 * largest else "black"
        axes.text(column, row, text, color=colour, ha="center", va="center", fontsize="small")
    axes.spines[:].set_visible(False)
    axes.set_title("Root mean square pair weight")
    return figure


def embeddings(fitted: Fitted, column: Hashable | None = None) -> "Figure":
    """A map on which a column's ids lie close if they interact alike with the other features.

    It shows the first two principal components of the ids' mean pair weights, which unlike their factors
    are identified. `column` names a field, by default the largest. Of over 3,000 ids, a sample is shown.
    """
    factors, encoder = CentredFactors(fitted, "embeddings"), fitted.encoder
    fields = factors.fields[factors.features]
    name = encoder.field_names[np.bincount(fields, minlength=1).argmax()] if column is None else str(column)
    if name not in encoder.field_names:
        raise ValueError(f"column must be one of {listing(encoder.field_names)}, not {column!r}.")
    field, rng = encoder.field_names.index(name), np.random.default_rng(0)
    members = factors.features[fields == field]
    partners = factors.features[fields != field] if field in fitted.one_hot else factors.features
    if len(members) < 2 or not len(partners):
        raise ValueError(f"embeddings needs two features in {name!r}, and others that they interact with.")
    shown = rng.permutation(members)[:_MOST_POINTS]
    points, shares = _components(_profiles(factors, shown, rng.permutation(partners)))

    figure = _figure(8, 6.5)
    axes = figure.subplots()
    axes.scatter(
        points[:, 0], points[:, 1], s=float(np.clip(8000 / len(shown), 6, 30)), alpha=0.5, linewidths=0
    )
    count = f"{len(shown):,}" + f" of {len(members):,}" * (len(shown) < len(members))
    axes.set_title(f"{_short(name)}: {count} features, by how they interact", **_PLAIN)
    axes.set_xlabel(f"first component ({shares[0]:.0%} of the variance), {_unit(fitted)}")
    axes.set_ylabel(f"second component ({shares[1]:.0%})")
    axes.margins(0.08)
    axes.set_aspect("equal", adjustable="datalim")
    _label_outliers(axes, points, [encoder.names[at].removeprefix(f"{name}=") for at in shown])
    return figure


def _figure(width: float, height: float) -> "Figure":
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise ImportError('Plots need matplotlib: in the jaxfm checkout, pip install ".[plot]".') from error
    return Figure((width, height), layout="constrained")


def _short(name: Any) -> str:
    text = " ".join(str(name).split())
    return text if len(text) <= 30 else text[:29] + "…"


def _unit(fitted: Fitted) -> str:
    if isinstance(fitted.task, Regression):
        return "in the target's units"
    return f"in {getattr(fitted.task, 'link', 'probit')} units"


def _least_level(task: Regression, belief: Belief, y: Array, _: None) -> Float[Array, " rows"]:
    """The level from which `interval` covers y. Clipping brings the mass beyond a bound onto it."""
    below = normal.cdf((y - belief.score) / belief.spread).mean(0)
    low, high = belief.levels if len(belief.levels) else (-jnp.inf, jnp.inf)
    level = jnp.maximum((2 * below - 1) * (y > low), (1 - 2 * below) * (y < high))
    return jnp.where((low <= y) & (y <= high), level, 1)


def _reliability(
    predicted: Float[np.ndarray, " rows"], happened: Bool[np.ndarray, " rows"]
) -> tuple[Float[np.ndarray, " bins"], Float[np.ndarray, " bins"], Int[np.ndarray, " bins"]]:
    """The mean prediction, the observed share and the count in bins of about equal size."""
    n_bins = int(np.clip(len(predicted) // 50, 2, 12))
    edges = np.quantile(predicted, np.arange(1, n_bins) / n_bins)
    _, bins, counts = np.unique(edges.searchsorted(predicted), return_inverse=True, return_counts=True)
    return np.bincount(bins, predicted) / counts, np.bincount(bins, happened) / counts, counts


def _plot_shares(
    axes: "Axes",
    expected: Float[np.ndarray, " points"],
    observed: Float[np.ndarray, " points"],
    counts: Int[np.ndarray, " points"] | int,
) -> Any:
    error = 2 * np.sqrt(expected * (1 - expected).clip(0) / counts)
    return axes.errorbar(expected, observed, error, marker="o", markersize=4, linewidth=1.2, elinewidth=0.8)


def _profiles(factors: CentredFactors, shown: Features, partners: Features) -> Float[np.ndarray, "ids some"]:
    """Mean pair weights with some partners. Each field counts alike, as it does in a row's score."""
    fields = factors.fields[partners]
    groups = [partners[fields == field] for field in np.unique(fields)[:_MOST_PARTNERS]]
    groups = [group[: _MOST_PARTNERS // len(groups)] for group in groups]
    stacked = np.vstack([factors.stacked(group) / len(group) ** 0.5 for group in groups])
    weights = np.vstack([factors.stacked(shown[chunk]) @ stacked.T for chunk in factors.chunks(len(shown))])
    # A feature's weight with itself is no part of any prediction.
    return factors.scale * np.where(shown[:, None] == np.concatenate(groups), 0, weights.astype(np.float64))


def _components(
    weights: Float[np.ndarray, "ids partners"],
) -> tuple[Float[np.ndarray, "ids 2"], Float[np.ndarray, " 2"]]:
    """Two principal components, and their shares of the variance."""
    centred = np.pad(weights - weights.mean(0), [(0, 0), (0, 1)])
    variances, directions = np.linalg.eigh(centred.T @ centred)
    points = centred @ directions[:, :-3:-1]
    # The signs are arbitrary, so fix them.
    points *= np.where((points**3).sum(0) < 0, -1, 1)
    return points, variances[:-3:-1].clip(0) / (variances.sum() or 1)


def _label_outliers(axes: "Axes", points: Float[np.ndarray, "ids 2"], names: list[str]) -> None:
    """Name the points farthest from the centre, where their labels fit and do not overlap."""
    axes.figure.draw_without_rendering()  # type: ignore[union-attr]
    frame = axes.get_window_extent()
    taken: list[Any] = []
    for at in np.argsort(-np.hypot(*points.T))[: 10 * _MOST_LABELS]:
        label = axes.annotate(
            _short(names[at]), points[at], (0, 4), textcoords="offset points", fontsize="small", **_PLAIN
        )
        for side in ("center", "left", "right"):
            label.set(horizontalalignment=side)
            box = label.get_window_extent().padded(6)
            if frame.x0 < box.x0 and box.x1 < frame.x1 and not box.count_overlaps(taken):
                axes.plot(*points[at], "o", color="C1", markersize=4)
                taken.append(box)
                break
        else:
            label.remove()
        if len(taken) == _MOST_LABELS:
            break
