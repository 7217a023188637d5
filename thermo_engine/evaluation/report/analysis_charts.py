"""Draws an analysis's figure from its tables and data, so that a stored one can be drawn again in another format."""

import io
from collections.abc import Callable
from typing import Any

import numpy as np

from thermo_engine.extras import needs_extra

with needs_extra("analyze", "drawing charts"):
    from matplotlib.figure import Figure
    from matplotlib.image import imread
    from matplotlib.ticker import MaxNLocator, NullFormatter

from thermo_engine.evaluation.analyses import Analysis, Rows
from thermo_engine.evaluation.report.charts import image_of

_ORANGE, _BLUE, _GREEN = "#d55e00", "#0072b2", "#009e73"


def draw_analysis(analysis: Analysis, suffix: str) -> bytes:
    """An analysis of continuation tendency that was stored without its scores keeps its pixels."""
    fill, height = _CHARTS[analysis.kind]
    if analysis.kind == "cts" and "scores" not in analysis.data:
        fill = _stored_pixels
    return image_of(lambda figure: fill(figure, analysis), (9, height), suffix)


def _stored_pixels(figure: Figure, analysis: Analysis) -> None:
    axes = figure.subplots()
    axes.imshow(imread(io.BytesIO(analysis.figure)), interpolation="none")
    axes.set_axis_off()


def _column(rows: Rows, name: str) -> np.ndarray:
    return np.array([row[name] for row in rows], float)


def _entropy(figure: Figure, analysis: Analysis) -> None:
    groups, forking, heads = analysis.tables["groups"], analysis.tables["forking_tokens"], analysis.data["heads"]
    shape = heads[-1]["layer"] + 1, heads[-1]["head"] + 1
    means, correlations = (_column(heads, name).reshape(shape) for name in ("attention_entropy", "correlation"))
    (curve, bars), (left, right) = figure.subplots(2, 2)
    curve.plot(_column(groups, "decoding_entropy"), _column(groups, "attention_entropy"), "o-", color=_ORANGE)
    curve.set(
        title="Tokens in equal groups, by decoding entropy",
        xlabel="decoding entropy (nats)",
        ylabel="attention entropy (nats)",
    )
    bars.barh([row["token"] for row in forking][::-1], _column(forking, "at_forks")[::-1], color=_BLUE)
    bars.set(title="Tokens that most often fork the reasoning", xlabel="uses among the least sure fifth of tokens")
    reach = max(float(np.abs(np.nan_to_num(correlations)).max()), 0.01)
    for axes, values, title, colours in (
        (left, means, "Mean attention entropy (nats)", {"cmap": "viridis"}),
        (
            right,
            correlations,
            "Its correlation with decoding entropy",
            {"cmap": "RdBu_r", "vmin": -reach, "vmax": reach},
        ),
    ):
        figure.colorbar(axes.imshow(values, aspect="auto", origin="lower", **colours))
        axes.set(title=title, xlabel="head", ylabel="layer")
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True))


def _quality(figure: Figure, analysis: Analysis) -> None:
    rows = analysis.tables["by_tau"]
    safe = next(((each["low"], each["high"]) for each in analysis.data["safe_range"]), None)
    titles = {
        "score": "Score, 1 to 4 (model-labelled)",
        "repetition": "Repeated runs of four tokens",
        "perplexity": "Perplexity under τ = 1",
    }
    names = [name for name in titles if name in rows[0]]
    for axes, name in zip(figure.subplots(1, len(names)), names, strict=True):
        taus = _column(rows, "tau")
        axes.plot(taus, _column(rows, name), "o-", color=_ORANGE, markersize=4)
        axes.fill_between(
            taus, _column(rows, f"{name}_low"), _column(rows, f"{name}_high"), color=_ORANGE, alpha=0.2, linewidth=0
        )
        if safe:
            axes.axvspan(*safe, color=_GREEN, alpha=0.15, linewidth=0, label="recommended")
        axes.set(title=titles[name], xlabel="τ")
        axes.update(
            {"score": {"ylim": (0.9, 4.1)}, "repetition": {"ylim": (0, 1)}, "perplexity": {"yscale": "log"}}[name]
        )
    axes.yaxis.set_major_formatter("{x:,g}")  # The usual labels of a log scale are formulas, which are switched off.
    axes.yaxis.set_minor_formatter("{x:,g}" if np.ptp(np.log10(axes.get_ylim())) < 1.2 else NullFormatter())
    if safe:
        axes.legend(loc="upper left", frameon=True, framealpha=1)


def _cts(figure: Figure, analysis: Analysis) -> None:
    method = "model-labelled" if analysis.settings["judge"] else "cue-word estimate"
    shown: dict[str, dict[float, Any]] = {}
    for row in analysis.data["scores"]:
        shown.setdefault(row["by"], {})[row["value"]] = row["cts"]
    panels = figure.subplots(1, max(len(shown), 1), sharey=True, squeeze=False)[0]
    for axes, (field, groups) in zip(panels, shown.items(), strict=False):
        colour = _ORANGE if field == "tau" else _BLUE
        axes.boxplot(list(groups.values()), showfliers=False, medianprops={"color": colour})
        axes.set_xticks(range(1, len(groups) + 1), [f"{value:g}" for value in groups])
        for place, scores in enumerate(groups.values(), 1):
            jitter = np.random.default_rng(0).uniform(-0.15, 0.15, len(scores))
            axes.plot(place + jitter, scores, ".", color=colour, alpha=0.35)
        axes.set(xlabel="attention temperature, τ" if field == "tau" else "sampling temperature")
    panels[0].set(ylabel=f"continuation tendency ({method})", ylim=(-0.03, 1.03))


def _fork(figure: Figure, analysis: Analysis) -> None:
    axes, branches = figure.subplots(), analysis.data["branches"]
    entropies = np.full((len(branches), max(1, *(branch["tokens"] for branch in branches))), np.nan)
    for row, branch in zip(entropies, branches, strict=True):
        row[: branch["tokens"]] = branch["decoding_entropy"]
    figure.colorbar(
        axes.imshow(entropies, aspect="auto", cmap="Blues", interpolation="nearest"), label="decoding entropy (nats)"
    )
    axes.plot(_column(branches, "parts_at"), range(len(branches)), "v", color=_ORANGE, markersize=9)
    axes.set_yticks(range(len(branches)), [f"τ = {branch['tau']:g}" for branch in branches])
    axes.set(
        xlabel="tokens after the fork", title="A triangle marks where a continuation parts from the one nearest τ = 1"
    )


# With each one's height in inches.
_CHARTS: dict[str, tuple[Callable[[Figure, Analysis], None], float]] = {
    "entropy": (_entropy, 7),
    "quality": (_quality, 3.2),
    "cts": (_cts, 3.4),
    "fork": (_fork, 3.4),
}
