"""Draws a bar chart of decoding speeds."""

from collections.abc import Mapping
from pathlib import Path

from forerun.common.errors import ForerunError, require_extra

_FORMATS = (".png", ".svg", ".pdf")


def check_plot(path: Path) -> None:
    """Raises if the plot could not be saved, so that a long run is not wasted."""
    require_extra("a plot", "plot", "matplotlib")
    if path.suffix.lower() not in _FORMATS:
        raise ForerunError(f"a plot's name must end in {' or '.join(_FORMATS)}, unlike {path}")
    if not path.parent.is_dir():
        raise ForerunError(f"there is no folder {path.parent} for the plot")


def plot_speeds(path: Path, title: str, speeds: Mapping[str, Mapping[str, float]]) -> None:
    """Saves the chart. `speeds` has tokens per second by task and then by engine."""
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    engines = list(next(iter(speeds.values())))
    with rc_context({"text.parse_math": False, "svg.fonttype": "none"}):
        width = min(40, max(7, 0.27 * len(speeds) * (len(engines) + 1)))
        figure = Figure(figsize=(width, 4.5), layout="constrained")
        axes = figure.subplots()
        step = 0.84 / len(engines)
        for index, engine in enumerate(engines):
            places = [task + (index + 0.5) * step - 0.42 for task in range(len(speeds))]
            bars = axes.bar(places, [row[engine] for row in speeds.values()], step, label=engine)
            axes.bar_label(bars, fmt="%.0f", fontsize=8)
        axes.set_xticks(range(len(speeds)), list(speeds))
        axes.set(title=title, ylabel="decoded tokens per second")
        axes.spines[["top", "right"]].set_visible(False)
        figure.legend(loc="outside lower center", ncols=min(3, len(engines)), frameon=False)
        try:
            figure.savefig(path, dpi=130)
        except OSError as error:
            raise ForerunError(f"cannot write {path}: {error.strerror}") from None
