"""The report's figures. Each is None if there is nothing to draw."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from sklearn.decomposition import PCA
from sklearn.manifold import TSNE
from sklearn.metrics import precision_recall_curve, roc_curve
from torch import Tensor

from embryo_dist.reports.page import COLOURS, GREY, Plot
from embryo_dist.stats.concordance import weighted_auc
from embryo_dist.targets.scores import Scores
from embryo_dist.targets.target import Target

FEWEST_MAPPED, MOST_MAPPED = 5, 1000
MOST_LOSS_POINTS = 500


def roc(runs: Mapping[str, Scores]) -> Plot | None:
    """A curve for each run's positive class; for one run with more than two classes, for each class."""
    curves = {name: (scores.observed == 1, scores.score) for name, scores in runs.items()}
    first = next(iter(runs.values()))
    if len(runs) == 1 and len(first.target.classes) > 2:
        classes = reversed(list(enumerate(first.target.classes)))  # In the colours of the t-SNE map.
        curves = {name: (first.labels == index, first.outputs[:, index]) for index, name in classes}
    curves = {name: curve for name, curve in curves.items() if 0 < curve[0].sum() < len(curve[0])}

    def draw(figure: Figure) -> None:
        axes = _unit_square(figure, "1 – specificity", "Sensitivity")
        lines = [axes.plot(*roc_curve(*curve)[:2], linewidth=1.8)[0] for curve in curves.values()]
        titles = [
            f"{name}, AUC {weighted_auc(positive, score, np.ones((1, len(score))))[0]:.3f}"
            for name, (positive, score) in curves.items()
        ]
        if len(lines) <= len(COLOURS):
            axes.legend(lines, titles, loc="lower right").set_in_layout(False)
        if len(runs) == 1 and len(first.target.classes) == 2:
            operating = [first.predictions[first.labels == label].mean() for label in (0, 1)]
            axes.plot(*operating, "o", color=COLOURS[1])

    return Plot(draw) if curves else None


def precision_recall(scores: Scores) -> Plot | None:
    positive = scores.observed == 1

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        precision, recall, _ = precision_recall_curve(positive, scores.score)
        axes.step(recall, [*precision[:-1], precision[-2]], where="post", linewidth=1.8)
        axes.axhline(positive.mean(), linestyle="--", color=GREY, linewidth=0.9)
        axes.set(xlabel="Sensitivity (recall)", ylabel="Precision", xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))

    return Plot(draw) if 0 < positive.sum() < len(positive) else None


def decision_curve(points: Sequence[Mapping[str, Any]]) -> Plot | None:
    """With a band for the model's intervals. Only the part around and above zero is of interest."""
    most = max((point[name] for point in points for name in ("model", "treat_all")), default=0)

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        _curve(axes, points, "threshold", "model", label="Model")
        _curve(axes, points, "threshold", "covariates", label="Columns alone")
        _curve(axes, points, "threshold", "treat_all", label="Treat all", color=GREY)
        _curve(axes, points, "threshold", "treat_none", label="Treat none", color=GREY, linestyle="--")
        if band := [(point["threshold"], *ends) for point in points if (ends := point["intervals"]["model"])]:
            across, low, high = np.transpose(band)
            axes.fill_between(across, low, high, color=COLOURS[0], alpha=0.15, linewidth=0)
        axes.set(
            xlabel="Threshold probability", ylabel="Net benefit", xlim=(0, 1), ylim=(-most / 5, 1.3 * most)
        )
        axes.legend(loc="upper right", ncols=2, columnspacing=1).set_in_layout(False)

    return Plot(draw) if most > 0 else None


def confusion(counts: Sequence[Sequence[int]], target: Target) -> Plot | None:
    """Each row is shaded by its own shares."""
    table, places = np.array(counts), np.arange(len(counts))

    def draw(figure: Figure) -> None:
        axes, shares = figure.subplots(), table / table.sum(1, keepdims=True).clip(min=1)
        shades = LinearSegmentedColormap.from_list("", ["#f4f6f9", "#7fb0cc"])
        axes.pcolor(places, places, shares, cmap=shades, vmin=0, vmax=1, edgecolors="white", linewidth=2)
        for (row, column), count in np.ndenumerate(table):
            size = min(12, 80 / len(table))
            axes.text(column, row, str(count), ha="center", va="center", size=size, in_layout=False)
        crowded = max(map(len, target.classes)) * len(table) > 36
        axes.set_xticks(places, target.classes, rotation=90 * crowded)
        axes.set_yticks(places, target.classes)
        axes.set(xlabel="Prediction", ylabel="Label", frame_on=False)
        axes.tick_params(length=0)
        axes.invert_yaxis()

    return Plot(draw) if table.sum() else None


def reliability(runs: Mapping[str, Sequence[Mapping[str, Any]]], target: Target) -> Plot | None:
    """A line through each run's bins, with their intervals if there is one run."""
    first = next(iter(runs.values()))

    def draw(figure: Figure) -> None:
        if target.positive:
            axes = _unit_square(figure, "Mean score", f"Share that is {target.positive}")
        else:
            axes = _diagonal(figure, "Mean score", f"Mean {target.name}", first[0]["score"])
        for bins in runs.values():
            _curve(axes, bins, "score", "observed", marker="o", markersize=5)
        if len(runs) == 1:
            ranges = [(each["score"], *each["interval"]) for each in first if each["interval"]]
            axes.vlines(*np.reshape(ranges, (-1, 3)).T, color=COLOURS[0], linewidth=1, alpha=0.4)
        elif len(runs) <= len(COLOURS):
            axes.legend(axes.lines[1:], list(runs), loc="upper left").set_in_layout(False)

    return Plot(draw) if len(first) > 1 else None


def scatter(scores: Scores) -> Plot | None:
    """Each sample's number (or a random thousand's) against its estimate."""
    shown = scores.take(np.random.default_rng(0).permutation(len(scores))[:MOST_MAPPED])

    def draw(figure: Figure) -> None:
        axes = _diagonal(figure, "Estimate", scores.target.name, shown.score[0])
        axes.scatter(shown.score, shown.labels, s=16, alpha=0.6, linewidths=0)

    return Plot(draw) if len(scores) else None


def tsne(scores: Scores, features: Tensor) -> Plot | None:
    """The encoder's `features` of these samples (or of a random thousand), by class."""
    chosen = np.random.default_rng(0).permutation(np.flatnonzero(~np.isnan(scores.labels)))[:MOST_MAPPED]
    points, shown = features[chosen].double().numpy(), scores.take(chosen)
    if len(np.unique(points, axis=0)) < FEWEST_MAPPED:
        return None
    points = PCA(min(50, *points.shape), random_state=0).fit_transform(points)
    x, y = (
        TSNE(
            perplexity=min(30, (len(points) - 1) / 3),
            max_iter=500,
            method="exact" if len(points) < 150 else "barnes_hut",
            random_state=0,
        )
        .fit_transform(points / points.std())
        .T
    )

    def draw(figure: Figure) -> None:
        axes = figure.subplots()
        axes.set_axis_off()
        if not (classes := scores.target.classes):
            figure.colorbar(axes.scatter(x, y, c=shown.labels, s=22, linewidths=0), label=scores.target.name)
            return
        marks = [
            axes.scatter(x[shown.labels == index], y[shown.labels == index], s=22, alpha=0.85, linewidths=0)
            for index in reversed(range(len(classes)))
        ]
        wrong = shown.predictions != shown.labels
        marks.append(
            axes.scatter(x[wrong], y[wrong], s=60, facecolors="none", edgecolors="#1d2733", linewidths=0.7)
        )
        figure.legend(marks, [*reversed(classes), "misclassified"], loc="outside right upper")

    return Plot(draw, 7.5, 4.4)


def training_curves(lines: Sequence[Mapping[str, Any]]) -> Plot | None:
    """The loss and the validation figures of a run's metrics.jsonl."""
    steps = [line for line in lines if "loss" in line]
    steps = steps[:: 1 + len(steps) // MOST_LOSS_POINTS]

    def draw(figure: Figure) -> None:
        loss, validation = figure.subplots(1, 2)
        loss.set(xlabel="Step", title="Training")
        validation.set(xlabel="Epoch", title="Validation")
        _curve(loss, steps, "step", "loss", label="loss", marker="." if len(steps) < 30 else "")
        _curve(loss, steps, "step", "chance_loss", label="chance", color=GREY, linestyle="--")
        logged = dict.fromkeys(name for line in lines for name in line if name.startswith("val_"))
        for name in (name for name in logged if name != "val_score"):
            label = name.removeprefix("val_").replace("_", " ").replace("auc", "AUC")
            _curve(validation, lines, "epoch", name, label=label, marker=".")
        if kept := [line["epoch"] for line in lines if line.get("kept")]:
            validation.axvline(kept[-1], color=GREY, linestyle=":", label="epoch kept")
        for axes in (loss, validation):
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
            if axes.lines:
                axes.legend()
            else:
                axes.set_axis_off()
                axes.text(0.5, 0.5, "No figure was logged.", ha="center", color=GREY)

    return Plot(draw, 9, 3) if steps else None


def _unit_square(figure: Figure, across: str, up: str) -> Axes:
    axes = figure.subplots()
    axes.plot([0, 1], [0, 1], "--", color=GREY, linewidth=0.9)
    axes.set(xlabel=across, ylabel=up, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
    return axes


def _diagonal(figure: Figure, across: str, up: str, through: float) -> Axes:
    axes = figure.subplots()
    axes.axline((through, through), slope=1, linestyle="--", color=GREY, linewidth=0.9)
    axes.set(xlabel=across, ylabel=up)
    return axes


def _curve(axes: Axes, lines: Sequence[Mapping[str, Any]], x: str, y: str, **style: Any) -> None:
    if points := [(line[x], line[y]) for line in lines if line.get(y) is not None]:
        axes.plot(*zip(*points, strict=True), linewidth=1.3, **style)
