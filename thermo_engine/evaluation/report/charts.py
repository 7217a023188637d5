"""Draws one run's charts from its rows of the report's tables."""

import io
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from thermo_engine.evaluation.report.tables import Record
from thermo_engine.evaluation.report.votes import BETAS, DEFAULT, THETAS
from thermo_engine.extras import needs_extra

with needs_extra("eval", "the HTML report"):
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = {"rs": "#555555", "dts": "#0072b2", "ats": "#d55e00", "layerwise": "#009e73", "headwise": "#cc79a7"}
_MARKERS = {"off": "o", "exact": "s", "confident": "^"}
STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # A level's name is the user's text.
    "svg.hashsalt": "thermo-engine",
}


def draw(table: str, rows: list[Record]) -> bytes | None:
    """An SVG, if the table has a chart."""
    if table not in _CHARTS or not rows:
        return None
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, image = Figure(figsize=(6.4, 3.4), layout="constrained"), io.BytesIO()
        _CHARTS[table](figure, rows)
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    return image.getvalue()


def _grouped(rows: list[Record], key: str) -> dict[Any, list[Record]]:
    groups: dict[Any, list[Record]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


def _percent(rows: list[Record], key: str) -> Any:
    """The value, and the ends of its interval, as [3, rows]. A missing end is NaN, which is not drawn."""
    return 100 * np.array([[row[key + end] for row in rows] for end in ("", "_low", "_high")], float)


def _pass_curve(figure: Figure, rows: list[Record]) -> None:
    axes = figure.subplots()
    for method, points in _grouped(rows, "method").items():
        ks, (value, low, high) = [point["k"] for point in points], _percent(points, "pass_at_k")
        axes.plot(ks, value, ".-", color=_COLOURS[method], label=method)
        axes.fill_between(ks, low, high, color=_COLOURS[method], alpha=0.1, linewidth=0)
    axes.set(xscale="log", xlabel="K", ylabel="Pass@K %, with 95% interval")
    ticks = [k for k in ks[:-1] if str(k)[0] in "125" and 1.3 * k < ks[-1]] + ks[-1:]
    axes.set_xticks(ticks, [str(k) for k in ticks])
    axes.minorticks_off()
    axes.legend()


def _differences(figure: Figure, rows: list[Record]) -> None:
    figure.set_figheight(0.9 + 0.24 * len(rows))
    axes, places = figure.subplots(), range(len(rows))
    value, low, high = _percent(rows, "difference")
    colours = [_COLOURS[row["method"]] for row in rows]
    axes.axvline(0, color="#999999", linewidth=0.8)
    axes.hlines(places, low, high, colors=colours)
    axes.scatter(value, places, color=colours, s=16)
    axes.set_yticks(places, [f"{row['metric']}: {row['method']} − {row['baseline']}" for row in rows])
    axes.set(xlabel="Difference in points, with 95% interval", ylim=(len(rows) - 0.5, -0.5))


def _theta_beta(figure: Figure, rows: list[Record]) -> None:
    groups = _grouped(rows, "method")
    figure.set_figheight(2.9 * len(groups))
    for axes, (method, cells) in zip(figure.subplots(len(groups), squeeze=False).flat, groups.items(), strict=True):
        grid = 100 * np.array([cell["accuracy"] for cell in cells]).reshape(len(THETAS), len(BETAS)).T
        # The scale spans at least 10 points, so that noise does not look like a landscape.
        axes.imshow(
            grid, cmap="Oranges", vmin=grid.min() - 2, vmax=grid.min() + 2 * max(np.ptp(grid), 5), aspect="auto"
        )
        for (beta, theta), accuracy in np.ndenumerate(grid):
            axes.text(theta, beta, f"{accuracy:.1f}", ha="center", va="center", fontsize=8)
        axes.add_patch(Rectangle((DEFAULT[0] - 0.5, DEFAULT[1] - 0.5), 1, 1, fill=False))
        axes.set_xticks(range(len(THETAS)), [f"{theta:g}" for theta in THETAS])
        axes.set_yticks(range(len(BETAS)), [f"{beta:g}" for beta in BETAS])
        axes.set(xlabel="θ", ylabel="β", title=f"{method}: accuracy %, with the default boxed")


def _by_tau(figure: Figure, rows: list[Record]) -> None:
    _tau_panel(figure.subplots(), rows)


def _by_level(figure: Figure, rows: list[Record]) -> None:
    groups = _grouped(rows, "level")
    across = min(len(groups), 3)
    down = -(-len(groups) // across)
    figure.set_size_inches(3.4 * across, 2.5 * down)
    for place, (level, points) in enumerate(groups.items(), 1):
        axes = figure.add_subplot(down, across, place)
        _tau_panel(axes, points)
        name = "".join(filter(str.isprintable, level))[:24]
        axes.set_title(f"{'Level ' if name.isdigit() else ''}{name} ({points[0]['problems']} problems)")


def _tau_panel(axes: Any, rows: list[Record]) -> None:
    places, (value, low, high) = np.arange(len(rows)), _percent(rows, "accuracy")
    bars = axes.twinx()
    bars.bar(places, [row["tokens"] for row in rows], color="#dddddd")
    bars.set_ylabel("Mean tokens (bars)")
    bars.spines.right.set_visible(True)
    axes.set(zorder=1, facecolor="none", xlabel="τ", ylabel="Accuracy % (line)")
    axes.plot(places, value, ".-", color=_COLOURS["ats"])
    axes.vlines(places, low, high, color=_COLOURS["ats"], linewidth=0.8)
    axes.set_ylim(bottom=0)
    step = -(-len(rows) // 6)
    axes.set_xticks(places[::step], [f"{row['tau']:.4g}" for row in rows[::step]])


def _early_stop(figure: Figure, rows: list[Record]) -> None:
    axes = figure.subplots()
    for method, points in _grouped(rows, "method").items():
        tokens, (value, low, high) = [point["tokens"] for point in points], _percent(points, "accuracy")
        axes.plot(tokens, value, color=_COLOURS[method], label=method)
        axes.vlines(tokens, low, high, color=_COLOURS[method], linewidth=0.8, alpha=0.5)
        for point, accuracy in zip(points, value, strict=True):
            axes.plot(point["tokens"], accuracy, _MARKERS[point["early_stop"]], color=_COLOURS[method])
    for early_stop, marker in _MARKERS.items():
        axes.plot([], [], marker, color="black", fillstyle="none", label=early_stop)
    axes.set(xlabel="Tokens a problem", ylabel="Accuracy %, with 95% interval")
    axes.set_xlim(left=0)
    figure.legend(loc="outside right upper")


_CHARTS: dict[str, Callable[[Figure, list[Record]], None]] = {
    "pass_curve": _pass_curve,
    "differences": _differences,
    "theta_beta": _theta_beta,
    "by_tau": _by_tau,
    "by_level": _by_level,
    "maps": _differences,
    "early_stop": _early_stop,
}
