"""The plots of docs/performance.md. A benchmark draws its own into build/plots/."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_FOLDER = Path(__file__).parents[2] / "build/plots"
_OURS, _THEIRS = "#1f6feb", "#9aa4af"

Line = tuple[Sequence[float], Sequence[float]]

matplotlib.rcParams.update({"svg.fonttype": "none", "axes.spines.top": False, "axes.spines.right": False})


def bars(name: str, label: str, values: Mapping[str, float]) -> None:
    """The least first. Those whose names start with "dsec" stand out."""
    figure = Figure(figsize=(8, 0.8 + 0.35 * len(values)), layout="constrained")
    axes, names = figure.subplots(), sorted(values, key=values.__getitem__, reverse=True)
    colours = [_OURS if each.startswith("dsec") else _THEIRS for each in names]
    axes.bar_label(axes.barh(names, [values[each] for each in names], color=colours), fmt="%.2f", padding=3)
    axes.set_xlabel(label)
    _save(figure, name)


def lines(name: str, label: str, panels: Mapping[str, Mapping[str, Line]]) -> None:
    """Panels side by side, with `label` below each and their own on their left."""
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    for axes, (quantity, series) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for legend, line in series.items():
            axes.plot(*line, label=legend)
        axes.set(
            xlabel=label, ylabel=quantity, xlim=0, ylim=(0, 1.15 * max(max(y) for _, y in series.values()))
        )
        if len(series) > 1:
            axes.legend(frameon=False)
    _save(figure, name)


def _save(figure: Figure, name: str) -> None:
    _FOLDER.mkdir(parents=True, exist_ok=True)
    figure.savefig(path := _FOLDER / f"{name}.svg", metadata={"Date": None})
    print(f"drew {path}", file=sys.stderr)
