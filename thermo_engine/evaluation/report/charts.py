"""Draws one run's charts from its rows of the report's tables."""

import io
import warnings
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from thermo_engine.evaluation.methods import METHODS
from thermo_engine.evaluation.report.tables import Record
from thermo_engine.evaluation.report.votes import BETAS, DEFAULT, THETAS
from thermo_engine.extras import needs_extra

with needs_extra("eval", "drawing charts"):
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.patches import Rectangle

# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = {"rs": "#555555", "dts": "#0072b2", "ats": "#d55e00", "layerwise": "#009e73", "headwise": "#cc79a7"}
_MORE_COLOURS = ("#e69f00", "#56b4e9", "#332288", "#882255", "#999933", *_COLOURS.values())
_LINES = ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))  # So that curves stay apart in grey, too.
_MARKERS = {"off": "o", "exact": "s", "confident": "^"}
STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "text.parse_math": False,  # A level's name is the user's text.
    "svg.hashsalt": "thermo-engine",
    "pdf.fonttype": 42,  # Publishers refuse matplotlib's default, Type 3.
}
_METADATA: dict[str, Any] = {
    "svg": {"Date": None, "Creator": "thermo-engine"},
    "pdf": {"CreationDate": None, "Creator": "thermo-engine"},
    "png": {"Software": None},
}


def image_of(fill: Callable[[Figure], None], size: tuple[float, float], suffix: str) -> bytes:
    """A figure of `size` inches as a PNG, SVG or PDF. The same drawing gives the same bytes."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure, image = Figure(figsize=size, layout="constrained"), io.BytesIO()
        fill(figure)
        figure.savefig(image, format=suffix, dpi=110, metadata=_METADATA[suffix])
    return image.getvalue()


def draw(table: str, rows: list[Record], runs: list[str], suffix: str) -> dict[str, bytes]:
    """The table's chart for each of the runs that have rows in it, if it has a chart."""
    groups = _grouped(rows, "run") if table in _CHARTS else {}
    return {
        run: image_of(partial(_CHARTS[table], rows=groups[run]), (6.4, 3.4), suffix) for run in runs if run in groups
    }


def _colours(rows: list[Record]) -> dict[str, str]:
    own = [method for method in _grouped(rows, "method") if method not in METHODS]
    return _COLOURS | dict(zip(own, cycle(_MORE_COLOURS), strict=False))


def _label(text: str, most: int = 24) -> str:
    """A user's text, made to fit. A legend would leave out a name that starts with an underscore."""
    text = "".join(filter(str.isprintable, text))
    text = text if len(text) <= most else f"…{text[1 - most :]}"
    return f" {text}" if text.startswith("_") else text


def _grouped(rows: list[Record], key: str) -> dict[Any, list[Record]]:
    groups: dict[Any, list[Record]] = {}
    for row in rows:
        groups.setdefault(row[key], []).append(row)
    return groups


def _percent(rows: list[Record], key: str) -> Any:
    """The value, and the ends of its interval, as [3, rows]. A missing end is NaN, which is not drawn."""
    return 100 * np.array([[row[key + end] for row in rows] for end in ("", "_low", "_high")], float)


def _pass_curve(figure: Figure, rows: list[Record]) -> None:
    axes, colours = figure.subplots(), _colours(rows)
    for (method, points), line in zip(_grouped(rows, "method").items(), cycle(_LINES), strict=False):
        ks, (value, low, high) = [point["k"] for point in points], _percent(points, "pass_at_k")
        axes.plot(ks, value, marker=".", linestyle=line, color=colours[method], label=_label(method))
        axes.fill_between(ks, low, high, color=colours[method], alpha=0.1, linewidth=0)
    axes.set(xscale="log", xlabel="K, the number of traces", ylabel="Pass@K (%), with 95% interval")
    ks = sorted({row["k"] for row in rows})
    ticks = [k for k in ks[:-1] if str(k)[0] in "125" and 1.3 * k < ks[-1]] + ks[-1:]
    axes.set_xticks(ticks, [str(k) for k in ticks])
    axes.minorticks_off()
    axes.legend()


def _differences(figure: Figure, rows: list[Record]) -> None:
    figure.set_figheight(0.9 + 0.24 * len(rows))
    axes, places = figure.subplots(), range(len(rows))
    value, low, high = _percent(rows, "difference")
    colours = [_colours(rows)[row["method"]] for row in rows]
    axes.axvline(0, color="#999999", linewidth=0.8)
    axes.hlines(places, low, high, colors=colours)
    axes.scatter(value, places, color=colours, s=16)
    axes.set_yticks(places, [*map(_comparison, rows)])
    axes.set(xlabel="Difference (points), with 95% interval", ylim=(len(rows) - 0.5, -0.5))


def _comparison(row: Record) -> str:
    metric = f"{row['rule']} vote" if row["rule"] else row["metric"]
    method, baseline = _label(row["method"], 16), _label(row["baseline"], 16)
    if "baseline_run" not in row:
        return f"{metric}: {method} − {baseline}"
    run, baseline_run = _label(row["run"], 16), _label(row["baseline_run"], 16)
    if row["method"] == row["baseline"]:
        return f"{metric} of {method}: {run} − {baseline_run}"
    return f"{metric}: {method} of {run} − {baseline} of {baseline_run}"


def _theta_beta(figure: Figure, rows: list[Record]) -> None:
    groups = _grouped(rows, "method")
    figure.set_figheight(2.9 * len(groups))
    # The panels share one colour scale, which spans at least 10 points so that small differences look small.
    accuracies = [100 * row["accuracy"] for row in rows]
    scale = {"vmin": min(accuracies) - 2, "vmax": min(accuracies) + 2 * max(np.ptp(accuracies), 5)}
    for axes, (method, cells) in zip(figure.subplots(len(groups), squeeze=False).flat, groups.items(), strict=True):
        grid = 100 * np.array([cell["accuracy"] for cell in cells]).reshape(len(THETAS), len(BETAS)).T
        axes.imshow(grid, cmap="Oranges", aspect="auto", **scale)
        for (beta, theta), accuracy in np.ndenumerate(grid):
            axes.text(theta, beta, f"{accuracy:.1f}", ha="center", va="center", fontsize=8)
        axes.add_patch(Rectangle((DEFAULT[0] - 0.5, DEFAULT[1] - 0.5), 1, 1, fill=False))
        axes.set_xticks(range(len(THETAS)), [f"{theta:g}" for theta in THETAS])
        axes.set_yticks(range(len(BETAS)), [f"{beta:g}" for beta in BETAS])
        axes.set(xlabel="θ", ylabel="β", title=f"{_label(method)}: accuracy (%), with the default boxed")


def _by_tau(figure: Figure, rows: list[Record]) -> None:
    """A panel for each method, or for each method and level. Panels share their scales, so that they compare."""
    groups: dict[tuple[str, str | None], list[Record]] = {}
    for row in rows:
        groups.setdefault((row["method"], row.get("level")), []).append(row)
    across = min(len(groups), 2)
    down = -(-len(groups) // across)
    if len(groups) > 1:
        figure.set_size_inches(6.8, 2.5 * down)
    colours, most_tokens = _colours(rows), max(1, *(row["tokens"] for row in rows))
    most_accuracy = max(1, np.nanmax(_percent(rows, "accuracy")))
    for place, ((method, level), points) in enumerate(groups.items(), 1):
        axes = figure.add_subplot(down, across, place)
        _tau_panel(axes, points, colours[method], 1.05 * most_accuracy, 1.05 * most_tokens)
        if level is not None:
            level = f", {'level ' if level.isdigit() else ''}{_label(level)} ({points[0]['problems']} problems)"
        axes.set_title(_label(method) + (level or ""))


def _tau_panel(axes: Any, rows: list[Record], colour: str, top: float, top_tokens: float) -> None:
    value, low, high = _percent(rows, "accuracy")
    has_maps = rows[0]["map"] is not None  # Maps have no order, so they are evenly spaced and no line joins them.
    places = np.arange(len(rows)) if has_maps else np.array([row["tau"] for row in rows])
    bars = axes.twinx()
    bars.bar(places, [row["tokens"] for row in rows], 0.8 * min(np.diff(places), default=1), color="#dddddd")
    bars.set(ylabel="Mean tokens (bars)", ylim=(0, top_tokens))
    bars.spines.right.set_visible(True)
    axes.set(zorder=1, facecolor="none", ylim=(0, top), ylabel="Accuracy (%), with 95% interval")
    axes.set_xlabel("Map, and its mean τ" if has_maps else "Attention temperature, τ")
    axes.plot(places, value, "o" if has_maps else "o-", color=colour, markersize=3.5, clip_on=False)
    axes.vlines(places, low, high, color=colour, linewidth=0.8)
    if has_maps or len(rows) <= 5:
        step = -(-len(rows) // 6)
        labels = [(f"{row['map']}\n" if has_maps else "") + f"{row['tau']:.4g}" for row in rows]
        axes.set_xticks(places[::step], labels[::step])


def _early_stop(figure: Figure, rows: list[Record]) -> None:
    axes, colours = figure.subplots(), _colours(rows)
    for (method, points), line in zip(_grouped(rows, "method").items(), cycle(_LINES), strict=False):
        tokens, (value, low, high) = [point["tokens"] for point in points], _percent(points, "accuracy")
        axes.plot(tokens, value, linestyle=line, color=colours[method], label=_label(method))
        axes.vlines(tokens, low, high, color=colours[method], linewidth=0.8, alpha=0.5)
        for point, accuracy in zip(points, value, strict=True):
            axes.plot(point["tokens"], accuracy, _MARKERS[point["early_stop"]], color=colours[method])
    for early_stop, marker in _MARKERS.items():
        axes.plot([], [], marker, color="black", fillstyle="none", label=f"early stop: {early_stop}")
    axes.set(xlabel="Mean tokens per problem", ylabel="Accuracy of the vote (%), with 95% interval")
    axes.set_xlim(left=0)
    figure.legend(loc="outside right upper")


_CHARTS: dict[str, Callable[..., None]] = {
    "pass_curve": _pass_curve,
    "differences": _differences,
    "between_runs": _differences,
    "theta_beta": _theta_beta,
    "by_tau": _by_tau,
    "by_level": _by_tau,
    "maps": _differences,
    "early_stop": _early_stop,
}
