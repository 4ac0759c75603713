"""The commands, in the order that `--help` lists them. Their workflows are imported lazily."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from pipeline.cli.command import CommandResult, app, register_command
from pipeline.errors import TerrafitError, format_count
from pipeline.products.summary import describe_store
from pipeline.products.summary_text import Summary, format_labelled_lines, format_summary, get_height_unit
from pipeline.runtime.progress import create_progress
from pipeline.settings import Settings, operations
from pipeline.store.store import Store
lazy from pipeline.products.lines import format_line_table
lazy from pipeline.products.validation.residuals import format_validation, format_verdicts
lazy from pipeline.products.volumes.sums import format_volume_table as format_volume_table
lazy from pipeline.settings.job import read_job
lazy from pipeline.workflows.classify import classify_files
lazy from pipeline.workflows.contours import export_contours, export_water
lazy from pipeline.workflows.demo import run_demo
lazy from pipeline.workflows.fit import fit_store
lazy from pipeline.workflows.grid import export_raster
lazy from pipeline.workflows.ingest import ingest_survey
lazy from pipeline.workflows.job import run_job
lazy from pipeline.workflows.mesh import export_mesh
lazy from pipeline.workflows.predict import export_lines, export_predictions, write_blunders
lazy from pipeline.workflows.report import export_report
lazy from pipeline.workflows.run import estimate_run, run_pipeline
lazy from pipeline.workflows.update import update_store, withdraw_from_store
lazy from pipeline.workflows.validate import AccuracyTest, validate_surface
lazy from pipeline.workflows.volume import compute_volumes
lazy from pipeline.workflows.write import get_output_operation

__all__ = ["app"]

# Text, since `Path` would alter a URL.
Inputs = Annotated[list[str], typer.Argument(help="Files, directories, globs or URLs, which are one survey.")]
StorePath = Annotated[Path, typer.Argument(help="The store's directory.")]
RASTER_HELP = "The .tif, .zarr, .nc or .bag to write."
Raster = Annotated[Path, typer.Option("--output", "-o", help=RASTER_HELP)]
Name = Annotated[str | None, typer.Option(help="The survey's name. Default: its first file's.")]
FittedStore = Annotated[Path, typer.Argument(help="A fitted store's directory.")]
CheckPoints = Annotated[
    list[str] | None, typer.Argument(help="Files of independent points. Default: cross-validate.")
]
Asprs = Annotated[float | None, typer.Option(help="Test against this ASPRS vertical class.", metavar="CM")]
Iho = Annotated[
    str | None,
    typer.Option(help="Test against this IHO S-44 order: exclusive, special, 1a, 1b or 2.", metavar="ORDER"),
]


@register_command(operations.DEMO, example="demo")
def demo(
    directory: Annotated[Path, typer.Argument(help="Where to put the results.")] = Path("terrafit-demo"),
    *,
    settings: Settings,
) -> Summary:
    """Generate the surveys of the walkthroughs, find the bare earth in one, and draw it."""
    return run_demo(directory, settings, create_progress())


@register_command(operations.RUN, example="survey.laz -o dem.tif --store site")
def run(
    inputs: Annotated[
        list[str], typer.Argument(help="Files, directories, globs or URLs of one survey, or a JOB.toml.")
    ],
    output: Annotated[Path | None, typer.Option("--output", "-o", help=RASTER_HELP)] = None,
    store: Annotated[Path | None, typer.Option(help="Keep the points and the fit in this store.")] = None,
    *,
    is_dry: Annotated[bool, typer.Option("--dry-run", help="Only say what the run would need.")] = False,
    flag_values: dict[str, Any],
) -> Summary | CommandResult:
    """Turn points into a raster: read them, fit the surface and write it. Or run a job file."""
    if inputs[0].lower().endswith(".toml"):
        if inputs[1:] or output or is_dry:
            raise TerrafitError(
                "A job file names its own inputs and outputs, and has no dry run. Give it alone."
            )
        flags, flag_names = Settings.load(**flag_values), operations.list_explicit_names(flag_values)
        job = read_job(Path(inputs[0]).expanduser(), flags, store, flag_names, get_output_operation)
        return run_job(job, create_progress())
    settings = operations.RUN.load_settings(flag_values, output=output)
    if output is None:
        raise TerrafitError("Name the raster to write with -o, such as -o dem.tif.")
    if is_dry:
        return CommandResult(*estimate_run(inputs, output, store, settings, create_progress()))
    return run_pipeline(inputs, output, store, settings, create_progress())


@register_command(operations.INGEST, example="site tiles/ --name january --date 2024-01-15")
def ingest(
    store: StorePath,
    inputs: Inputs,
    name: Name = None,
    *,
    settings: Settings,
) -> Summary:
    """Add one survey's points to a store."""
    return describe_store(ingest_survey(store, inputs, name, settings, create_progress()))


@register_command(operations.FIT, example="site")
def fit(
    store: StorePath,
    *,
    retune: Annotated[bool, typer.Option("--retune", help="Select the fit's parameters again.")] = False,
    settings: Settings,
) -> Summary:
    """Fit a store's points, or fold its updates in."""
    return describe_store(fit_store(Store.open(store).files, settings, create_progress(), retune=retune))


@register_command(operations.UPDATE, example="site june.laz --date 2024-06-01")
def update(
    store: StorePath,
    inputs: Annotated[
        list[str] | None, typer.Argument(help="As for ingest, or none to add only lines or polygons.")
    ] = None,
    name: Name = None,
    method: Annotated[
        Literal["auto", "shards", "refit"], typer.Option(help="auto takes the cheaper.")
    ] = "auto",
    *,
    append: Annotated[
        bool, typer.Option("--append", help="Add the points to the survey --name, as a batch.")
    ] = False,
    settings: Settings,
) -> Summary:
    """Add a survey to a fitted store, and change the surface only near it."""
    return describe_store(
        update_store(
            Store.open(store).files, inputs or None, name, method, settings, create_progress(), appends=append
        )
    )


@register_command(operations.WITHDRAW, example="site june")
def withdraw(
    store: StorePath, name: Annotated[str, typer.Argument(help="The survey's name.")], *, settings: Settings
) -> Summary:
    """Take a survey, or a file of lines or polygons, out of a store."""
    return describe_store(withdraw_from_store(Store.open(store).files, name, settings, create_progress()))


@register_command(operations.GRID, example="site -o dem.tif --resolution 0.5 --layers elevation,slope")
def grid(store: StorePath, output: Raster, *, settings: Settings) -> Summary:
    """Write a fitted store's surface as a raster."""
    return export_raster(Store.open(store), output, settings, create_progress())


@register_command(operations.PREDICT, example="site places.csv -o heights.csv")
def predict(
    store: StorePath,
    points: Annotated[Path, typer.Argument(help="A file of points, in the store's coordinate system.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The CSV file to write.")],
    *,
    uncertainty: Annotated[
        bool, typer.Option("--uncertainty", help="Add each height's standard deviation.")
    ] = False,
    settings: Settings,
) -> CommandResult:
    """Write the surface's height at the points in a file."""
    count = export_predictions(store, points, output, settings, create_progress(), uncertainty=uncertainty)
    return CommandResult({"path": str(output), "places": count}, f"Wrote {count:,} heights to {output}")


@register_command(example="site")
def info(store: StorePath) -> CommandResult:
    """Describe a store."""
    summary = describe_store(Store.open(store))
    return CommandResult(summary, format_summary(summary, verbose=True))


@register_command(operations.CONTOURS, example="site -o contours.gpkg --interval 0.5")
def contours(
    store: FittedStore,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .gpkg, .geojson, .shp or .dxf to write.")
    ],
    *,
    settings: Settings,
) -> CommandResult:
    """Write a fitted store's contours as 3-D lines."""
    summary = export_contours(Store.open(store), output, settings, create_progress())
    return CommandResult(summary, f"Wrote {format_count(summary['lines'], 'contour')} to {output}")


@register_command(operations.MESH, example="site -o surface.xml --max-error 0.05")
def mesh(
    store: FittedStore,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .xml (LandXML), .dxf or .obj to write.")
    ],
    *,
    settings: Settings,
) -> CommandResult:
    """Write a fitted store's surface as a TIN for CAD."""
    summary = export_mesh(Store.open(store), output, settings, create_progress())
    error = f"{summary['max_error']:g} {summary.get('z_unit', '')}".rstrip()
    return CommandResult(
        summary,
        f"Wrote {format_count(summary['faces'], 'triangle')}, within {error} of the surface at its cell "
        f"centres, to {output}",
    )


@register_command(operations.VOLUME, example="site --minus toe --clip piles.gpkg")
def volume(
    store: FittedStore,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The CSV file to write.")] = None,
    *,
    settings: Settings,
) -> CommandResult:
    """Measure cut, fill and net volume over a base: in each polygon of --clip, or everywhere."""
    rows = compute_volumes(Store.open(store), settings, output, create_progress())
    return CommandResult(
        rows, format_volume_table(rows, str(settings.minus)) + (f"\nWrote {output}" if output else "")
    )


@register_command(operations.CLASSIFY, example="raw.laz -o classified.laz")
def classify(
    inputs: Annotated[
        list[Path], typer.Argument(help="Files, directories or globs, which together are one survey.")
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .laz or .las to write, or a directory.")
    ],
    *,
    ground_only: Annotated[
        bool, typer.Option("--ground-only", help="Give only ground, noise and class 1, which is faster.")
    ] = False,
    height_above_ground: Annotated[
        bool, typer.Option("--height-above-ground", help="Add the dimension HeightAboveGround.")
    ] = False,
    save_model: Annotated[
        Path | None, typer.Option(help="Save the model trained on the inputs' ground, as .npz for --model.")
    ] = None,
    settings: Settings,
) -> CommandResult:
    """Copy point clouds with classes for ground, vegetation, buildings, bridges and noise."""
    summary = classify_files(
        inputs,
        output,
        save_model,
        settings,
        create_progress(),
        adds_heights=height_above_ground,
        ground_only=ground_only,
    )
    text = (
        "Points    {points:,}, of which {classified:,} were classified\n"
        "Ground    {ground:,} found by terrafit\n"
        "Noise     {noise:,}\n"
    )
    if not ground_only:
        text += "Objects   {vegetation:,} in vegetation, {buildings:,} on buildings, {bridges:,} on bridges\n"
    return CommandResult(summary, f"{text.format(**summary)}Output    {output}")


@register_command(operations.VALIDATE, example="site checks.csv --asprs 10 -o residuals.csv")
def validate(
    store: FittedStore,
    checkpoints: CheckPoints = None,
    asprs: Asprs = None,
    iho: Iho = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A CSV file for each point's error.")
    ] = None,
    *,
    settings: Settings,
) -> CommandResult:
    """Measure a surface's errors at check points, or by cross-validation."""
    test = AccuracyTest(checkpoints or (), asprs, iho)
    result = validate_surface(Store.open(store), test, settings, create_progress(), output)
    return CommandResult(result, format_validation(result))


@register_command(
    operations.REPORT, example='site checks.csv --asprs 10 --title "North quarry" -o report.html'
)
def report(
    store: FittedStore,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .html file to write.")],
    checkpoints: CheckPoints = None,
    asprs: Asprs = None,
    iho: Iho = None,
    title: Annotated[str | None, typer.Option(help="The page's heading. Default: the store's name.")] = None,
    *,
    settings: Settings,
) -> CommandResult:
    """Write one page for a client: the verdict, maps, check points, volumes and surveys."""
    test = AccuracyTest(checkpoints or (), asprs, iho, title)
    result = export_report(Store.open(store), output, test, settings, create_progress())
    return CommandResult(
        result, format_labelled_lines([*format_verdicts(result), ("Output", result["path"])])
    )


@register_command(operations.LINES, example="site -o lines.csv")
def lines(
    store: StorePath,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="The CSV file to write.")] = None,
    *,
    settings: Settings,
) -> CommandResult:
    """List each flight line or track, with its vertical offset from those that it overlaps."""
    rows = export_lines(opened := Store.open(store), output, settings)
    text = format_line_table(rows, get_height_unit(describe_store(opened)))
    return CommandResult(rows, text + (f"\nWrote {output}" if output else ""))


@register_command(operations.WATER, example="site -o water.gpkg")
def water(
    store: FittedStore,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The .gpkg, .geojson, .shp or .dxf to write.")
    ],
    *,
    settings: Settings,
) -> CommandResult:
    """Write the water that was flattened, as 3-D polygons."""
    summary = export_water(Store.open(store), output, settings)
    return CommandResult(summary, f"Wrote {format_count(summary['polygons'], 'water polygon')} to {output}")


@register_command(operations.BLUNDERS, example="site -o blunders.csv")
def blunders(
    store: FittedStore,
    output: Annotated[Path, typer.Option("--output", "-o", help="The CSV file to write.")],
    *,
    settings: Settings,
) -> CommandResult:
    """Write the points that the fit left out as blunders."""
    count = write_blunders(store, output, settings)
    return CommandResult(
        {"path": str(output), "blunders": count}, f"Wrote {format_count(count, 'blunder')} to {output}"
    )
