"""The demo: synthetic surveys for the walkthroughs, one of which is gridded and rendered."""

from pathlib import Path
from typing import Any

import rasterio
from matplotlib import colormaps
from matplotlib.colors import LightSource
from matplotlib.image import imsave

from pipeline.paths.outputs import open_draft
from pipeline.paths.reservation import plan_file
from pipeline.products.demo import compilation, dredging, drone, stockyard
from pipeline.products.rasters.writing import plan_raster_output
from pipeline.runtime.progress import Progress
from pipeline.settings import Settings
from pipeline.workflows.reservation import (
    reserve_workflow_paths,
)
from pipeline.workflows.run import get_scratch_store, run_pipeline

FILES: dict[str, Any] = drone.FILES | stockyard.FILES | dredging.FILES | compilation.FILES


def run_demo(directory: Path, settings: Settings, progress: Progress) -> dict[str, Any]:
    """Write the walkthroughs' data to `directory`, with the bare earth of survey.laz and its hillshade."""
    dem, picture = directory / "dem.tif", directory / "hillshade.png"
    for name in FILES:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
    outputs = [plan_file(path, [path.suffix]) for path in (picture, *(directory / name for name in FILES))]
    with reserve_workflow_paths(
        settings, [], [plan_raster_output(dem, settings), *outputs], get_scratch_store(dem)
    ):
        for name, write in FILES.items():
            with open_draft(directory / name) as draft:
                write(draft)
        summary = run_pipeline(directory / "survey.laz", dem, None, settings, progress)
        draw_hillshade(dem, picture)
    summary["grid"]["path"] += f" and {picture}"
    return summary


def draw_hillshade(dem_path: Path, image_path: Path) -> None:
    """Write a coloured hillshade of the first band of the GeoTIFF `dem_path` to `image_path`."""
    with rasterio.open(dem_path) as raster:
        heights, (dx, dy) = raster.read(1, masked=True), raster.res
    low, high = heights.min(), heights.max()
    colours = colormaps["gist_earth"](0.42 + 0.56 * (heights - low) / (high - low))
    shade = LightSource(315, 40).hillshade(heights.filled(low), dx=dx, dy=dy)
    colours[..., :3] *= 0.2 + 0.8 * shade[..., None]
    with open_draft(image_path) as draft:
        imsave(draft, colours)
