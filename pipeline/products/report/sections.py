"""The report's sections on the surveys, water, method, fit and volumes.

Local files are shown by name only, never with their directories.
"""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from pipeline import __version__
from pipeline.errors import MAX_LISTED_ITEMS, format_count, format_name_list
from pipeline.paths.redaction import redact_secrets
from pipeline.products.lines import LineRow, format_line_cells
from pipeline.products.report import markup
from pipeline.products.report.maps import ReportMaps, format_area_unit
from pipeline.products.summary_text import (
    CONSTRAINT_NOUNS,
    MAX_LISTED_WATER_BODIES,
    Summary,
    get_height_unit,
    get_length_unit,
)
from pipeline.runtime.process import get_command_line
from pipeline.surface.model import Model

HASH_DIGITS = 16  # Enough to distinguish any two deliveries.
LENGTH_LABELS = {"point_spacing": "Point spacing", "spacing": "Centres apart"}
VOLUME_TERMS_TEXT = (
    "Fill is material above the earlier surface or the base, and cut is space below it. The net volume lies "
    "within the margin shown with 95% confidence. Between two surveys, cut and fill leave out changes that "
    "noise could explain, so they need not add up to the net."
)


def redact_path(path: str) -> str:
    """Return `path` without its credentials if it is a URL, or else only its last component."""
    path = redact_secrets(path)
    is_remote = re.match(r"(?!file:)[a-z][a-z0-9+.-]+:/", path, re.IGNORECASE)
    return path if is_remote else re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def redact_command(command: str) -> str:
    """Return the shell command line `command`, with `redact_path` applied to each argument."""
    words = (re.fullmatch(r"(--[\w-]+=)?(.*)", word, re.DOTALL) for word in shlex.split(command))
    return shlex.join((word[1] or "") + redact_path(word[2]) for word in words if word)


def _format_survey_date(survey: Summary) -> str:
    """Return the date of `survey`, with its time unless that is midnight, or "" if it has none."""
    return (survey["date"] or "").removesuffix("T00:00:00").replace("T", " ")


def render_surveys_section(summary: Summary) -> str:
    """Return HTML for the surveys and constraints of `summary`.

    Each survey gets a table, or only one row if there are more than `MAX_LISTED_ITEMS`.
    """
    if len(surveys := summary["surveys"]) > MAX_LISTED_ITEMS:
        rows = (
            [
                survey["name"],
                _format_survey_date(survey),
                f"{survey['points']:,}",
                format_name_list(_list_file_names(survey)),
            ]
            for survey in surveys
        )
        html = markup.render_table(("Name", "Date", "Points", "Files"), rows, [2])
    else:
        html = "".join(
            markup.render_subheading(survey["name"])
            + markup.render_properties(_list_survey_properties(survey, summary))
            for survey in surveys
        )
    constraint_texts = [
        f"{format_count(constraint['shapes'], CONSTRAINT_NOUNS[constraint['kind']])} "
        f"from {redact_path(constraint['source'])}"
        for constraint in summary["constraints"]
    ]
    return html + markup.render_paragraph(
        f"Also given: {'; '.join(constraint_texts)}." if constraint_texts else ""
    )


def render_water_section(summary: Summary) -> str:
    """Return an HTML table of the largest water bodies of `summary`, or "" if it has none."""
    if not (bodies := sorted(summary["water"], key=lambda water: -water["area"])):
        return ""
    unit = get_length_unit(summary)
    headings = (
        "Kind",
        f"Level ({get_height_unit(summary)})",
        f"Area ({format_area_unit(unit)})",
        f"X ({unit})",
        f"Y ({unit})",
    )
    rows = (
        [
            water["kind"].capitalize(),
            f"{water['level']:.2f}" + f" to {water['downstream_level']:.2f}" * (water["kind"] == "river"),
            f"{water['area']:,.0f}",
            f"{water['x']:.0f}",
            f"{water['y']:.0f}",
            redact_path(water["source"]) if water["source"] else "found from the points",
        ]
        for water in bodies[:MAX_LISTED_WATER_BODIES]
    )
    return markup.render_paragraph(
        "In these areas the surface is the level of the water, and not the bed beneath it.",
        f"These are the largest {MAX_LISTED_WATER_BODIES} of {len(bodies):,}."
        * (len(bodies) > MAX_LISTED_WATER_BODIES),
    ) + markup.render_table((*headings, "Outline"), rows, range(1, 5))


def render_lines_section(rows: Sequence[LineRow], summary: Summary) -> str:
    """Return HTML for the largest offsets among the `rows` of lines, or nothing if no lines overlap."""
    measured = sorted(
        (row for row in rows if row["offset_95"] is not None), key=lambda row: -abs(row["offset"])
    )
    if not measured:
        return ""
    headings, *cells = format_line_cells(measured[:MAX_LISTED_WATER_BODIES], get_height_unit(summary))
    removed_count = sum(row["removed"] for row in measured)
    return markup.render_paragraph(
        f"Of {len(rows):,} flight lines or tracks, {len(measured):,} overlap another. An offset is how far a "
        "line lay above the others, and RMSD is its root mean square difference from those that it overlaps.",
        f"The fit removed {format_count(removed_count, 'offset')}." if removed_count else "None was removed.",
        f"These are the largest {len(cells)}." * (len(cells) < len(measured)),
    ) + markup.render_table(headings, cells, range(2, 7))


def _list_survey_properties(survey: Summary, summary: Summary) -> Iterator[tuple[str, str]]:
    unit, z_unit, provenance = get_length_unit(summary), get_height_unit(summary), survey["provenance"] or {}
    yield "Date", _format_survey_date(survey)
    points = format_count(survey["points"], "sounding" if survey["soundings"] else "point")
    if spacing := survey["spacing"]:
        points += f", about {spacing['along']:,g} {unit} apart"
        points += f" on lines {spacing['across']:,g} {unit} apart" * (
            spacing["across"] > 2 * spacing["along"]
        )
    yield "Used", points
    dropped = {"in other classes": survey["nonground"], **survey["dropped"]}
    yield "Not used", ", ".join(f"{count:,} {reason}" for reason, count in dropped.items() if count)
    if survey["found_ground"] is not None:
        yield "Ground", f"{survey['found_ground']:,} points were classified as ground automatically"
    elif survey["classes"]:
        yield "Classes", ", ".join(map(str, survey["classes"])) + ", as delivered"
    yield "Stated accuracy", f"{survey['accuracy']:g} {z_unit}" if survey["accuracy"] else ""
    yield "Priority", str(survey["priority"] or "")
    files = provenance.get("files") or []
    for file in files[:MAX_LISTED_ITEMS]:
        digest = f", SHA-256 {file['sha256'][:HASH_DIGITS]}…" if file["sha256"] else ""
        yield "File", f"{redact_path(file['path'])} ({file['size']:,} bytes{digest})"
    yield "Other files", format_name_list(_list_file_names(survey)[MAX_LISTED_ITEMS:]) if files else ""
    yield "Source", "" if files else format_name_list(_list_file_names(survey))
    for text in dict.fromkeys(
        description
        for adjustment in provenance.get("adjustments", ())
        for description in _format_adjustment(adjustment, z_unit)
    ):
        yield "Adjusted", text
    if shift := provenance.get("shift"):
        offsets = "{x:+.3f} {0} in X, {y:+.3f} {0} in Y and {z:+.3f} {1} in Z".format(unit, z_unit, **shift)
        yield "Aligned", f"by {offsets}, onto the earlier surface"


def _list_file_names(survey: Summary) -> list[str]:
    paths = [file["path"] for file in (survey["provenance"] or {}).get("files", ())] or survey["inputs"]
    return list(map(redact_path, paths))


def _format_adjustment(adjustment: dict[str, Any], unit: str) -> Iterator[str]:
    if transformation := adjustment["transformation"]:
        yield f"transformed by {transformation['name']}" + (
            f", good to {transformation['accuracy']:g} m" if transformation["accuracy"] else ""
        )
    if adjustment["z_scale"] != 1:
        yield f"heights multiplied by {adjustment['z_scale']:.7g}, for their unit or sign"
    if adjustment["z_offset"]:
        yield f"{adjustment['z_offset']:+g} {unit} added to every value"
    if grid := adjustment["z_offset_grid"]:
        yield f"heights shifted by the grid {redact_path(grid['path'])}"


def format_subtitle(summary: Summary) -> str:
    """Return the survey count, date range and point count of `summary` as one line."""
    dates = sorted({_format_survey_date(survey)[:10] for survey in summary["surveys"]} - {""})
    date_range = f", {' to '.join(dict.fromkeys((dates[0], dates[-1])))}" if dates else ""
    survey_count = format_count(len(summary["surveys"]), "survey")
    return f"{survey_count}{date_range} · {format_count(summary['points'], 'point')}"


def list_main_properties(maps: ReportMaps) -> Iterator[tuple[str, str]]:
    """Yield (label, text) pairs for the CRS, datum, height range and area of the surface in `maps`."""
    summary, unit = maps.summary, get_length_unit(maps.summary)
    yield "Coordinate system", summary["crs"] or "not stated"
    yield "Vertical datum", maps.gridder.reference.datum or "not stated"
    if maps.has_height.any():
        low, high = np.quantile(maps.grids["elevation"][maps.has_height], (0, 1))
        yield maps.quantity, f"about {low:,.1f} to {high:,.1f} {maps.unit}, positive {summary['positive']}"
    yield "Area", f"about {float(f'{maps.area:.3g}'):,.12g} {format_area_unit(unit)}"


def render_method_section(model: Model, summary: Summary) -> str:
    """Return HTML that describes how `model`, whose summary is `summary`, was fitted."""
    surveys, fit, requested = summary["surveys"], summary["fit"], model.frame.requested
    is_classified = any(survey["found_ground"] for survey in surveys)
    kind = "soundings" if all(survey["soundings"] for survey in surveys) else "points"
    smoothing_text = "fixed in advance" if requested["smoothing"] else "chosen from the data"
    has_breaklines = any(constraint["kind"] == "breaklines" for constraint in summary["constraints"])
    command = get_command_line()
    return markup.render_paragraph(
        "The ground was separated from plants and buildings by an automatic classifier." * is_classified,
        f"A smooth surface was fitted to {summary['points']:,} {kind} by least squares, as a sum of radial "
        f"basis functions, with the smoothing {smoothing_text}.",
        f"The fit left out {format_count(fit['blunders'], 'outlier')}, too far from the neighbouring points."
        * bool(fit["blunders"]),
        "Where surveys overlap and agree, all of them count. Where they differ, the surface follows the "
        "later one, unless their priorities or accuracies say otherwise." * (len(surveys) > 1),
        "The surface is sharpened along the breaklines that were given." * has_breaklines,
        "Water is held level." * bool(summary["water"]),
        "Narrow gaps are interpolated, and wide ones are left empty.",
        "The uncertainty was calibrated by fitting parts of the surface again without some of their points."
        * model.basis.supports_holdout_fits,
    ) + markup.render_properties(
        [("Software", f"terrafit {__version__}"), ("Command", redact_command(command) if command else "")]
    )


def _format_condition(condition: Mapping[str, Any]) -> str:
    return f"{float(f'{condition["scaled"]:.2g}'):,.10g}, for {condition['of']}"


def render_fit_section(maps: ReportMaps) -> str:
    """Return HTML for the fit's parameters and diagnostics, with the residual and zone maps of `maps`."""
    summary, unit = maps.summary, get_length_unit(maps.summary)
    fit, zones = summary["fit"], summary["zones"] or [summary["settings"] | {"points": summary["points"]}]
    keys = [
        key for key in (*LENGTH_LABELS, "smoothing", "tension") if isinstance(zones[0].get(key), float | int)
    ]
    headings = [
        f"{LENGTH_LABELS[key]} ({unit})" if key in LENGTH_LABELS else key.capitalize() for key in keys
    ]
    rows = (
        [
            f"Zone {zone_number}" if len(zones) > 1 else "Everywhere",
            f"{zone['points']:,}",
            *(np.format_float_positional(zone[key], 3, fractional=False, trim="-") for key in keys),
        ]
        for zone_number, zone in enumerate(zones, 1)
    )
    properties = {
        "Misfit": f"{fit['residual']:.3f} {get_height_unit(summary)} RMS at the fitted points",
        "Basis functions": f"{fit['centres']:,}",
        "Condition number": _format_condition(fit["condition"]) if fit["condition"] else "",
    }
    return (
        markup.render_table(["Where", "Points", *headings], rows, range(1, 2 + len(keys)))
        + markup.render_properties(properties.items())
        + markup.render_figures(maps.draw_fit_maps())
    )


class VolumeChanges(NamedTuple):
    """Volumes to report. Each of `rows` has `name`, `cut`, `fill`, `net`, `net_95` and `compared_area`."""

    rows: Sequence[Mapping[str, Any]]
    grid: np.ndarray | None  # The height change of the first row, in the store's sign convention.
    remark: str = ""


def render_changes_section(changes: VolumeChanges, maps: ReportMaps) -> str:
    """Return HTML for the volume table and the change map of `changes`, on the raster of `maps`."""
    if changes.grid is None:
        return markup.render_paragraph(changes.remark)
    area_unit = format_area_unit(get_length_unit(maps.summary))
    volume_unit = area_unit.replace("²", "³").replace("square", "cubic")
    headings = [
        "",
        *(f"{name} ({volume_unit})" for name in ("Cut", "Fill", "Net", "Margin")),
        f"Compared ({area_unit})",
    ]
    decimals = int(max(row["cut"] + row["fill"] for row in changes.rows) < 1000)
    templates = {"cut": "{:,.{}f}", "fill": "{:,.{}f}", "net": "{:+,.{}f}", "net_95": "± {:,.{}f}"}
    rows = (
        [
            row["name"],
            *(template.format(row[key], decimals) for key, template in templates.items()),
            f"{row['compared_area']:,.0f}",
        ]
        for row in changes.rows
    )
    image = maps.draw_change(changes.grid, f"{changes.rows[0]['name']}.")
    return (
        markup.render_table(headings, rows, range(1, 6))
        + markup.render_paragraph(VOLUME_TERMS_TEXT, changes.remark)
        + markup.render_figures([image], is_main=True)
    )
