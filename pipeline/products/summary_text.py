"""Format a summary as text: the inputs, the reference system, the fit and the outputs."""

from collections.abc import Iterable, Iterator
from typing import Any

from pipeline.errors import MAX_LISTED_ITEMS, format_count

Summary = dict[str, Any]
LabelledLines = Iterator[tuple[str, str]]
MAX_LISTED_WATER_BODIES = 50
CONSTRAINT_NOUNS = {
    "water": "water polygon",
    "breaklines": "breakline",
    "coastline": "land polygon",
    "exclude": "excluded area",
    "keep": "kept area",
}

CONDITION_TEMPLATE = "{unscaled:.2g} before scaling, {scaled:.2g} after, for {of}"


def format_summary(summary: Summary, *, verbose: bool = False) -> str:
    """Return `summary` as the text that a job prints. `verbose` adds solver settings and diagnostics."""
    return format_labelled_lines(generate_summary_lines(summary, verbose=verbose))


def format_labelled_lines(lines: Iterable[tuple[str, str]]) -> str:
    """Return `lines`, which are (label, text) pairs, as two aligned columns."""
    rows = list(lines)
    width = max(10, *(len(label) + 1 for label, _ in rows))
    return "\n".join(f"{label:<{width}}{text}" for label, text in rows)


def format_table(rows: Iterable[Iterable[str]]) -> str:
    """Return `rows` of cells as text, with the first column aligned to the left and the rest to the right."""
    table = [list(map(replace_unprintable, row)) for row in rows]
    name_width, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    return "\n".join(
        "  ".join([name.ljust(name_width), *map(str.rjust, cells, widths, strict=True)]).rstrip()
        for name, *cells in table
    )


def replace_unprintable(text: str) -> str:
    """Return `text` with a space for each unprintable character. A name may contain control codes."""
    return "".join(character if character.isprintable() else " " for character in text)


def get_length_unit(summary: Summary) -> str:
    """Return the display name of the horizontal unit of `summary`."""
    return "degrees" if summary["map_unit"] == "degree" else summary["map_unit"] or "map units"


def get_area_unit(summary: Summary) -> str:
    """Return the display name of the area unit of `summary`, such as "square metres"."""
    unit = get_length_unit(summary)
    return "square " + {"m": "metres", "ft": "feet", "us-ft": "US survey feet"}.get(unit, unit)


def get_height_unit(summary: Summary) -> str:
    """Return the display name of the z unit of `summary`.

    It defaults to the map unit, or to metres if the map unit is the degree.
    """
    return (
        summary["z_unit"]
        or ("m" if summary["map_unit"] == "degree" else summary["map_unit"])
        or "height units"
    )


def generate_summary_lines(summary: Summary, *, verbose: bool) -> LabelledLines:
    """Yield the (label, text) lines of `summary`. `verbose` is as for `format_summary`."""
    results = [output["result"] for output in summary.get("outputs", ())]
    rasters = [result for result in results if isinstance(result, dict) and "shape" in result]
    dropped, grid = summary["dropped"], summary.get("grid") or next(iter(rasters), None)
    reasons = f" ({', '.join(f'{count:,} {reason}' for reason, count in dropped.items())})" if dropped else ""
    yield "Points", f"{summary['points']:,} used, {sum(dropped.values()):,} dropped{reasons}"
    if (omitted_count := len(summary["surveys"]) - MAX_LISTED_ITEMS) > 0:
        yield "Survey", f"{omitted_count:,} earlier ones, which `terrafit info --json` lists"
    for survey in summary["surveys"][-MAX_LISTED_ITEMS:]:
        yield from _format_survey(survey, summary, verbose=verbose)
    if sounding_names := [survey["name"] for survey in summary["surveys"] if survey["soundings"]]:
        subject = (
            "the points"
            if len(sounding_names) == len(summary["surveys"])
            else ", ".join(sounding_names[:MAX_LISTED_ITEMS])
        )
        yield (
            "Soundings",
            f"{subject} are taken as soundings, and never classified or flattened; see --soundings",
        )
    yield from _format_constraints(summary)
    yield "CRS", (grid or summary)["crs"] or "none"
    yield _format_height_range(grid or summary, is_change="volume" in summary)
    if grid:
        yield from _format_grid(grid)
    yield from (
        _format_fit(summary, verbose=verbose)
        if summary["fitted"]
        else [("Fit", "not up to date; run `terrafit fit`")]
    )
    if volume := summary.get("volume"):
        text = "cut {cut:,.1f}, fill {fill:,.1f}, net {net:+z,.1f} ± {net_95:,.1f} {volume_unit}"
        area = f"{volume['compared_area']:,.0f} {volume['volume_unit'].replace('cubic', 'square')}"
        yield "Volume", f"{text.format(**volume)}, over {area}"
    if "grid" in summary:
        yield "Output", summary["grid"]["path"]
    for output in summary.get("outputs", ()):
        yield "Output", output["path"] + ("" if output["written"] else " was already up to date")
        for row in output["result"][:MAX_LISTED_ITEMS] if isinstance(output["result"], list) else ():
            if row["net"] is not None:
                yield "Volume", "{name}: net {net:+z,.1f} ± {net_95:,.1f} {unit}".format(**row)
    if "seconds" in summary:
        yield "Time", f"{summary['seconds']:.1f} seconds"


def _format_survey(survey: Summary, summary: Summary, *, verbose: bool) -> LabelledLines:
    details, unit = [format_count(survey["points"], "point")], get_length_unit(summary)
    if spacing := survey["spacing"]:
        has_track_lines = spacing["across"] > 2 * spacing["along"]
        line_spacing = f" on lines {spacing['across']:g} {unit} apart" if has_track_lines else ""
        details.append(f"{spacing['along']:g} {unit} apart{line_spacing}")
    if survey["batches"] > 1:
        details.append(f"in {survey['batches']:,} batches")
    if survey["date"]:
        details.append(survey["date"].removesuffix("T00:00:00"))
    yield "Survey", f"{survey['name']}: {', '.join(details + [survey['state']] * verbose)}"
    if shift := (survey["provenance"] or {}).get("shift"):
        offsets = f"{shift['x']:+z.3f} {unit} in x, {shift['y']:+z.3f} {unit} in y and {shift['z']:+z.3f}"
        yield (
            "Aligned",
            f"by {offsets} {get_height_unit(summary)} in z, on {shift['unchanged']:.0%} of the overlap",
        )
    if (lines := survey["lines"]) and lines["overlapping"]:
        largest = f"the largest offset is {lines['max_offset']:.3f} {get_height_unit(summary)}"
        removed = (
            f"{format_count(lines['adjusted'], 'offset')} removed" if lines["adjusted"] else "none removed"
        )
        yield (
            "Lines",
            f"{lines['overlapping']:,} overlap, and {largest}; {removed}. `terrafit lines` lists them",
        )
    if survey["found_ground"] is not None:
        yield "Ground", f"{survey['found_ground']:,} points found to be ground by terrafit"
    if bounds := survey["cropped_to"]:
        yield "Window", f"cropped to the points near {_format_bounds(bounds)}"


def _format_constraints(summary: Summary) -> LabelledLines:
    """Yield a line for each constraint file, and for each of the largest water bodies."""
    z_unit = get_height_unit(summary)
    for constraint in summary["constraints"]:
        yield (
            "Given",
            f"{constraint['name']}: "
            f"{format_count(constraint['shapes'], CONSTRAINT_NOUNS[constraint['kind']])}",
        )
    for water in sorted(summary["water"], key=lambda water: -water["area"])[:MAX_LISTED_WATER_BODIES]:
        downstream_text = f" falling to {water['downstream_level']:.2f}" if water["kind"] == "river" else ""
        details = [
            f"{water['kind']} flattened at level {water['level']:.2f}{downstream_text} {z_unit}",
            f"{water['area']:,.0f} {get_area_unit(summary)} around ({water['x']:.0f}, {water['y']:.0f})",
            *([f"from {water['source']}"] if water["source"] else []),
        ]
        yield "Water", ", ".join(details)
    if (omitted_count := len(summary["water"]) - MAX_LISTED_WATER_BODIES) > 0:
        yield "Water", f"{format_count(omitted_count, 'smaller area')}, which --json lists"


def _format_height_range(summary: Summary, *, is_change: bool) -> tuple[str, str]:
    unit, sign = get_height_unit(summary), f"positive {summary['positive']}"
    label = "Changes" if is_change else "Depths" if summary["positive"] == "down" else "Heights"
    if heights := summary.get("heights"):
        return label, f"{heights[0]:,.2f} to {heights[1]:,.2f} {unit}, {sign}"
    return "Z unit", f"{unit if summary['z_unit'] or summary['map_unit'] else 'not stated'}, {sign}"


def _format_grid(grid: Summary) -> LabelledLines:
    (rows, columns), unit = grid["shape"], get_length_unit(grid)
    size = f"{columns:,} x {rows:,} cells of {grid['resolution']:g} {unit}"
    gap = f", max gap {grid['max_gap']:g}" if grid["max_gap"] else ""
    yield "Grid", f"{size}, bounds {_format_bounds(grid['bounds'])}{gap}"
    if "empty" not in grid:
        return
    text = f"{grid['empty']:.1%} of the cells" if grid["empty"] else "no cells"
    if (enclosed_fraction := grid["empty_enclosed"]) and not grid["clipped"]:
        area = float(f"{enclosed_fraction * rows * columns * grid['resolution'] ** 2:.2g}")
        text += f", including about {area:,.10g} {get_area_unit(grid)} of enclosed gaps. "
        text += "A larger --max-gap fills them."
    yield "Empty", text


def _format_fit(summary: Summary, *, verbose: bool) -> LabelledLines:
    fit, unit = summary["fit"], get_length_unit(summary)
    residual = f"{fit['residual']:g} {get_height_unit(summary)}"
    yield "Residual", f"{residual} RMS from all the fitted points; `terrafit validate` tests it on others"
    if fit["blunders"]:
        yield "Blunders", f"{format_count(fit['blunders'], 'point')} left out of the fit"
    if not verbose:
        return
    settings = {
        name: value if isinstance(value, str) else f"{value:.3g}"
        for name, value in summary["settings"].items()
    }
    yield "Settings", ", ".join(f"{name.replace('_', ' ')} {value}" for name, value in settings.items())
    for zone in summary["zones"]:
        extent = f" within {_format_bounds(zone['bounds'])}" if zone["bounds"] else ""
        points = f"{format_count(zone['points'], 'point')} {zone['point_spacing']:.2g} {unit} apart{extent}"
        template = "centres {spacing:.2g} {unit} apart, smoothing {smoothing:.2g}, tension {tension:.2g}"
        yield "Zone", f"{points}: {template.format(**zone, unit=unit)}"
    yield "Fit", f"{fit['centres']:,} centres in {format_count(fit['tiles'], 'tile')}"
    yield "Condition", CONDITION_TEMPLATE.format(**fit["condition"])


def _format_bounds(bounds: Iterable[float]) -> str:
    return " ".join(f"{edge:.10g}" for edge in bounds)
