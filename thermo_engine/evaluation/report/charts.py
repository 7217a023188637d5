"""Draws the figures of a run and of its analyses from their tables, so that each can be had in any format."""

import io
import warnings
from collections.abc import Callable
from functools import partial
from itertools import cycle
from typing import Any

import numpy as np

from thermo_engine.errors import needs_extra
from thermo_engine.evaluation.analyses import Analysis, Rows
from thermo_engine.evaluation.experiment import METHODS
from thermo_engine.evaluation.report.outcomes import BETAS, DEFAULT, THETAS
from thermo_engine.evaluation.report.tables import Record

with needs_extra("eval", "drawing charts"):
    import matplotlib
    from matplotlib.figure import Figure
    from matplotlib.font_manager import FontProperties, findfont, get_font
    from matplotlib.image import imread
    from matplotlib.patches import Rectangle
    from matplotlib.ticker import MaxNLocator, NullFormatter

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


def draw(table: str, rows: list[Record], summaries: list[Record], suffix: str) -> dict[str, bytes]:
    """The table's chart for each run that has rows in it, if it has a chart. A method has one colour in all charts."""
    if table not in _CHARTS:
        return {}
    own = dict.fromkeys(method for summary in summaries for method in summary["methods"] if method not in METHODS)
    colours = _COLOURS | dict(zip(own, cycle(_MORE_COLOURS), strict=False))
    groups = _grouped([row | {"colour": colours[row["method"]]} for row in rows], "run")
    runs = [summary["run"] for summary in summaries if summary["run"] in groups]
    return {run: image_of(partial(_CHARTS[table], rows=groups[run]), (6.4, 3.4), suffix) for run in runs}


def can_draw(text: str) -> bool:
    """Whether the font has all its letters. Others come out as empty boxes."""
    font = get_font(findfont(FontProperties()))
    return all(font.get_char_index(ord(char)) for char in text)


def _label(text: str, max_length: int = 24) -> str:
    """A user's text, made to fit. A legend would leave out a name that starts with an underscore."""
    text = "".join(filter(str.isprintable, text))
    text = text if len(text) <= max_length else f"…{text[1 - max_length :]}"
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
    axes = figure.subplots()
    for (method, points), line in zip(_grouped(rows, "method").items(), cycle(_LINES), strict=False):
        colour = points[0]["colour"]
        ks, (value, low, high) = [point["k"] for point in points], _percent(points, "pass_at_k")
        axes.plot(ks, value, marker=".", linestyle=line, color=colour, label=_label(method))
        axes.fill_between(ks, low, high, color=colour, alpha=0.1, linewidth=0)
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
    colours = [row["colour"] for row in rows]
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
    max_tokens = max(1, *(row["tokens"] for row in rows))
    max_accuracy = max(1, np.nanmax(_percent(rows, "accuracy")))
    for place, ((method, level), points) in enumerate(groups.items(), 1):
        axes = figure.add_subplot(down, across, place)
        _tau_panel(axes, points, points[0]["colour"], 1.05 * max_accuracy, 1.05 * max_tokens)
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
    axes = figure.subplots()
    for (method, points), line in zip(_grouped(rows, "method").items(), cycle(_LINES), strict=False):
        colour = points[0]["colour"]
        tokens, (value, low, high) = [point["tokens"] for point in points], _percent(points, "accuracy")
        axes.plot(tokens, value, linestyle=line, color=colour, label=_label(method))
        axes.vlines(tokens, low, high, color=colour, linewidth=0.8, alpha=0.5)
        for point, accuracy in zip(points, value, strict=True):
            axes.plot(point["tokens"], accuracy, _MARKERS[point["early_stop"]], color=colour)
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


_ORANGE, _BLUE, _GREEN = "#d55e00", "#0072b2", "#009e73"


def draw_analysis(analysis: Analysis, suffix: str) -> bytes:
    """An analysis of continuation tendency that was stored without its scores keeps its pixels."""
    fill, height = _ANALYSIS_CHARTS[analysis.kind]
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
_ANALYSIS_CHARTS: dict[str, tuple[Callable[[Figure, Analysis], None], float]] = {
    "entropy": (_entropy, 7),
    "quality": (_quality, 3.2),
    "cts": (_cts, 3.4),
    "fork": (_fork, 3.4),
}
