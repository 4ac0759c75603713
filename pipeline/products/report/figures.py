"""Render the report's maps and histogram as PNG, with Matplotlib."""

import math
from collections.abc import Mapping, Sequence
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import LogNorm, Normalize, to_rgba
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.patheffects import withStroke
from matplotlib.ticker import FuncFormatter, MaxNLocator, NullFormatter
from matplotlib.typing import ColorType
from mpl_toolkits.axes_grid1.anchored_artists import AnchoredSizeBar

from pipeline.products.uncertainty.error_model import compute_weighted_quantile
from pipeline.products.validation.residuals import Scores
from pipeline.spatial.boxes import Box

# Widths are in inches. A 9-point font stays legible when a main map fills the page width and others fill
# half.
MAIN_WIDTH, HALF_WIDTH, DOTS_PER_INCH, FONT_SIZE = 7.2, 4.4, 160, 9
# The minimum and maximum height of a map divided by its width. A map outside this range is padded.
ASPECT_RATIO_LIMITS = (0.35, 1.1)
NODATA_COLOUR, LINE_COLOUR, HIGHLIGHT_COLOUR = "#eceae4", "#1d2429", "#c8201a"
TEXT_OUTLINE = [withStroke(linewidth=2.2, foreground="white")]
MAX_LABELS, MAX_LABEL_LENGTH = 40, 16


class Marker(NamedTuple):
    """A labelled point on a map, in map coordinates."""

    x: float
    y: float
    label: str
    kind: str  # A key of MARKER_STYLES.


MARKER_STYLES: dict[str, dict[str, Any]] = {
    "Check point": {"marker": "o", "c": "white", "edgecolors": LINE_COLOUR, "s": 20},
    "In vegetation": {"marker": "^", "c": "#b6e3a0", "edgecolors": LINE_COLOUR, "s": 28},
    "Not scored": {"marker": "X", "c": LINE_COLOUR, "edgecolors": "white", "s": 34},
    "Large error": {"marker": "o", "c": HIGHLIGHT_COLOUR, "edgecolors": "white", "s": 60},
}


class MapFigure:
    """A north-up map of `bounds` with a scale bar.

    `unit` is the map unit's name, and `is_main` selects full width.
    """

    def __init__(self, bounds: Box, unit: str, *, is_main: bool = False) -> None:
        self.extent = bounds.west, bounds.east, bounds.south, bounds.north
        x_range, y_range = bounds.east - bounds.west, bounds.north - bounds.south
        aspect_ratio, width = (
            float(np.clip(y_range / x_range, *ASPECT_RATIO_LIMITS)),
            MAIN_WIDTH if is_main else HALF_WIDTH,
        )
        self.figure = Figure((width, (width - 1.5) * aspect_ratio + 0.9), layout="compressed")
        self.axes = axes = self.figure.add_subplot(facecolor=NODATA_COLOUR, aspect="equal")
        self.legend_handles: list[Any] = []
        margin_x, margin_y = (
            max(y_range / aspect_ratio - x_range, 0) / 2,
            max(x_range * aspect_ratio - y_range, 0) / 2,
        )
        self.view = Box(
            bounds.west - margin_x, bounds.south - margin_y, bounds.east + margin_x, bounds.north + margin_y
        )
        axes.ticklabel_format(style="plain", useOffset=False)
        units_per_inch = (self.view.east - self.view.west) / (width - 1.5)
        step = _round_down(2.2 * units_per_inch)  # At least 0.88 inch, which fits a coordinate label.
        for axis, (low, high) in ((axes.xaxis, self.view[::2]), (axes.yaxis, self.view[1::2])):
            # Omit ticks near the corners, where the labels of the two axes would overlap.
            axis.set_ticks(
                step
                * np.arange(math.ceil((low + units_per_inch / 3) / step), (high - units_per_inch / 3) / step)
            )
        axes.tick_params(labelsize=FONT_SIZE - 1.5, colors="#55606a")
        axes.tick_params("y", labelrotation=90)
        for label in axes.get_yticklabels():
            label.set_verticalalignment("center")
        self._add_scale_bar(unit)

    def draw_image(self, colours: np.ndarray) -> None:
        """Draw `colours`, an RGBA array of shape (rows, columns, 4), over the bounds."""
        self.axes.imshow(colours, extent=self.extent)

    def draw_values(self, values: np.ndarray, colormap: str, norm: Normalize, label: str) -> None:
        """Draw the 2-D array `values` with `colormap` and `norm`, and a colour bar titled `label`."""
        self.add_colour_bar(self.axes.imshow(values, colormap, norm, extent=self.extent), label)

    def draw_mask(self, mask: np.ndarray, colour: ColorType, label: str) -> None:
        """Fill the true cells of `mask` with `colour`, and add `label` to the legend if there are any."""
        if mask.any():
            self.draw_image(np.where(mask[..., None], to_rgba(colour), 0.0))
            self.add_legend_entry(colour, label)

    def add_legend_entry(self, colour: ColorType, label: str) -> None:
        """Add a patch of `colour`, named `label`, to the legend."""
        self.legend_handles.append(Patch(facecolor=colour, edgecolor="#8a939b", linewidth=0.5, label=label))

    def add_colour_bar(self, mappable: ScalarMappable, label: str, *, is_downward: bool = False) -> None:
        """Add a colour bar for `mappable`, titled `label`. If `is_downward`, its values increase downward."""
        bar = self.figure.colorbar(mappable, ax=self.axes, format=FuncFormatter(lambda v, _: f"{v:,.6g}"))
        bar.set_label(label, fontsize=FONT_SIZE)
        bar.ax.tick_params(labelsize=FONT_SIZE - 1)
        if isinstance(mappable.norm, LogNorm):
            bar.set_ticks([float(f"{tick:.2g}") for tick in np.geomspace(*bar.ax.get_ylim(), 11)[1::2]])
            bar.ax.yaxis.set_minor_formatter(NullFormatter())
            bar.ax.minorticks_off()
        else:
            bar.locator = MaxNLocator(6, steps=[1, 2, 5, 10])
        if is_downward:
            bar.ax.invert_yaxis()

    def draw_markers(self, markers: Sequence[Marker]) -> None:
        """Draw `markers`, and label up to `MAX_LABELS` of them in order, skipping overlapping labels."""
        visible = [m for m in markers if self.view.contains(np.array([[m.x, m.y]]))[0]]
        for kind, marker_style in MARKER_STYLES.items():
            if xy := [marker[:2] for marker in visible if marker.kind == kind]:
                self.legend_handles.append(
                    self.axes.scatter(*np.transpose(xy), label=kind, linewidths=0.7, zorder=6, **marker_style)
                )
        character_width, label_boxes = (
            (self.view.east - self.view.west) / 85,
            [Box(np.inf, np.inf, np.inf, np.inf)],
        )
        for x, y, label, kind in visible:
            label = label if len(label) <= MAX_LABEL_LENGTH else f"{label[: MAX_LABEL_LENGTH - 1]}…"
            length = (len(label) + 1) * character_width
            direction = 1 if x + length < self.view.east else -1
            label_box = Box(
                min(x, x + direction * length),
                y - character_width,
                max(x, x + direction * length),
                y + character_width,
            )
            if len(label_boxes) <= MAX_LABELS and not label_box.intersects(np.array(label_boxes)).any():
                label_boxes.append(label_box)
                weight, align = (
                    "bold" if kind == "Large error" else "normal",
                    "left" if direction > 0 else "right",
                )
                style: dict[str, Any] = {
                    "fontsize": FONT_SIZE - 2,
                    "weight": weight,
                    "path_effects": TEXT_OUTLINE,
                    "parse_math": False,
                }
                self.axes.annotate(
                    label,
                    (x, y),
                    (5 * direction, 0),
                    textcoords="offset points",
                    ha=align,
                    va="center",
                    **style,
                ).set_in_layout(False)

    def render_png(self) -> bytes:
        """Add the legend, and return the figure as PNG."""
        self.axes.set(xlim=self.view[::2], ylim=self.view[1::2])
        if self.legend_handles:
            self.figure.legend(
                handles=self.legend_handles,
                loc="outside lower center",
                ncols=self._legend_column_count,
                fontsize=FONT_SIZE - 1,
                frameon=False,
            )
        return _encode_png(self.figure)

    @property
    def _legend_column_count(self) -> int:
        max_label_length = max(len(entry.get_label()) for entry in self.legend_handles)
        return max(int(self.figure.get_figwidth() / (0.065 * max_label_length + 0.5)), 1)

    def _add_scale_bar(self, unit: str) -> None:
        max_length = (self.view.east - self.view.west) / 5
        length = _round_down(max_length)
        label = f"{length / 1000:,g} km" if unit == "m" and length >= 1000 else f"{length:,.10g} {unit}"
        style = {"size_vertical": max_length / 35, "pad": 0.35, "sep": 3, "borderpad": 0.5}
        bar = AnchoredSizeBar(self.axes.transData, length, label, "lower left", **style)
        bar.txt_label.get_children()[0].set_fontsize(FONT_SIZE - 1)
        bar.patch.set(alpha=0.85, linewidth=0)
        self.axes.add_artist(bar)
        arrow_style: dict[str, Any] = {
            "ha": "center",
            "va": "top",
            "fontsize": FONT_SIZE,
            "linespacing": 0.9,
            "path_effects": TEXT_OUTLINE,
        }
        self.axes.annotate("▲\nN", (1, 1), (-10, -5), "axes fraction", "offset points", **arrow_style)


def build_log_norm(values: np.ndarray) -> Normalize:
    """Return a logarithmic norm that covers the central 99% of the positive `values`."""
    positive = values[values > 0]
    low, high = np.quantile(positive, (0.005, 0.995)) if len(positive) else (1, 1)
    # A narrower scale would make noise look like a pattern.
    padding_factor = max(math.sqrt(4 * low / high), 1.05)
    return LogNorm(low / padding_factor, high * padding_factor)


def build_symmetric_norm(values: np.ndarray, fraction: float = 0.99, min_limit: float = 0.0) -> Normalize:
    """Return a zero-centred norm that covers `fraction` of the finite `values`, and at least ±`min_limit`."""
    magnitudes = np.abs(values[np.isfinite(values)])
    limit = max(float(np.quantile(magnitudes, fraction)) if len(magnitudes) else 0, min_limit, 1e-3)
    return Normalize(-limit, limit)


def draw_histogram(scores_by_label: Mapping[str, Scores], x_label: str) -> tuple[bytes, bool]:
    """Return a stacked histogram of the errors in `scores_by_label` as PNG, and whether it is clipped.

    `x_label` is the axis title. In a clipped histogram, the outer bins include the errors beyond them. That
    happens only with more than 200 points.
    """
    combined = Scores.concatenate(scores_by_label.values())
    count, magnitudes = len(combined.errors), np.abs(combined.errors)
    limit = max(
        magnitudes.max()
        if count <= 200
        else 1.2 * compute_weighted_quantile(magnitudes, 0.99, combined.weights),
        1e-3,
    )
    bin_count = int(
        np.clip(
            limit
            / max(compute_weighted_quantile(magnitudes, 0.68, combined.weights), 1e-9)
            * count ** (1 / 3),
            10,
            50,
        )
    )
    edges = np.asarray(MaxNLocator(bin_count, steps=[1, 2, 2.5, 5, 10]).tick_values(-limit, limit))
    is_unweighted = (combined.weights == 1).all()
    figure = Figure((MAIN_WIDTH, 2.5), layout="constrained")
    axes: Axes = figure.add_subplot(axisbelow=True)
    axes.hist(
        [np.clip(scores.errors, edges[0], edges[-1]) for scores in scores_by_label.values()],
        list(edges),
        weights=[
            scores.weights * (1 if is_unweighted else 100 / combined.weights.sum())
            for scores in scores_by_label.values()
        ],
        color=["#39699b", "#7fb069", "#a9b0b7"][: len(scores_by_label)],
        label=list(scores_by_label),
        stacked=True,
        edgecolor="white",
        linewidth=0.5,
    )
    axes.set_xlabel(x_label, fontsize=FONT_SIZE)
    axes.set_ylabel("Points" if is_unweighted else "Share of the points (%)", fontsize=FONT_SIZE)
    axes.yaxis.set_major_locator(MaxNLocator(5, integer=True))
    axes.tick_params(labelsize=FONT_SIZE - 1)
    axes.grid(axis="y", color="#e4e8eb")
    axes.axvline(0, color=LINE_COLOUR, linewidth=0.7)
    axes.spines[["top", "right"]].set_visible(False)
    if len(scores_by_label) > 1:
        axes.legend(fontsize=FONT_SIZE - 1, frameon=False)
    return _encode_png(figure), bool(magnitudes.max() > edges[-1])


def _round_down(length: float) -> float:
    """Return the largest value up to `length` that is 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(length))
    return max(step * power for step in (1, 2, 5) if step * power <= length * 1.001)


def _encode_png(figure: Figure) -> bytes:
    options: dict[str, Any] = {
        "dpi": DOTS_PER_INCH,
        "bbox_inches": "tight",
        "pad_inches": 0.04,
        "metadata": {"Software": None},
    }
    figure.savefig(file := BytesIO(), format="png", **options)
    return file.getvalue()
