"""Run the walkthroughs, and regenerate their figures and printed output.

From the repository's root: python -m docs.walkthroughs.redraw [PAGE...]
"""

import contextlib
import re
import sys
import tempfile
from pathlib import Path

import geopandas
import laspy
import matplotlib.pyplot as plt
import numpy as np
import rioxarray
from matplotlib.colors import LightSource, ListedColormap, Normalize, TwoSlopeNorm, to_rgba
from rasterio.fill import fillnodata
from xarray import DataArray

import terrafit
from pipeline.products.demo import dredging, drone
from pipeline.spatial.columns import X, Y
from tests.examples import run_commands

PAGE_DIRECTORY = Path(__file__).resolve().parent
LAND_COLOURS = ListedColormap(plt.get_cmap("gist_earth")(np.linspace(0.42, 0.95, 256)))
SEA_AND_LAND_COLOURS = ListedColormap(
    np.vstack([plt.get_cmap("Blues_r")(np.linspace(0.05, 0.8, 256)), LAND_COLOURS(np.arange(256))])
)
# A block of commands, and the block after it that shows what the last of them prints.
STEP_PATTERN = re.compile(r"^(```sh\n(.*?)^```\n)(\n```text\n.*?^```\n)?", re.M | re.S)


def run_page(page):
    """Run the commands of the Markdown file `page`, and write their output into it."""

    def run_step(step):
        output = re.sub(r"^Time .*\n", "", run_commands(step[2]), flags=re.M)
        return step[1] + (f"\n```text\n{output}```\n" if step[3] else "")

    page.write_text(STEP_PATTERN.sub(run_step, page.read_text(encoding="utf-8")), encoding="utf-8")


@contextlib.contextmanager
def open_figure(name, height, column_count=1, **layout):
    """Yield `column_count` axes in a figure `height` inches tall, and save it as `name` beside the pages."""
    figure, axes = plt.subplots(1, column_count, figsize=(10, height), layout="constrained", **layout)
    yield axes
    figure.savefig(PAGE_DIRECTORY / name, dpi=100, pil_kwargs={"optimize": True, "quality": 80})
    plt.close(figure)


def read_band(path, index=0):
    """Return the band of the raster at `path` that has this zero-based `index`."""
    with rioxarray.open_rasterio(path, masked=True) as raster:
        return raster[index].load()


def apply_hillshade(image, grid, exaggeration):
    """Multiply the RGBA `image` in place by the hillshade of `grid` at this `exaggeration`, and return it."""
    cell_size, filled = grid.rio.resolution()[0], fillnodata(grid.values.copy(), grid.notnull().values)
    image[..., :3] *= (
        0.3
        + 0.7 * LightSource(315, 45).hillshade(filled, exaggeration, cell_size, cell_size)[..., None] ** 0.8
    )
    return image


def draw_oblique_view(axis, title, x, y, z, colours, size):
    """Draw the points `x`, `y`, `z` on `axis` in an oblique view from the south, with the nearest on top."""
    order = np.argsort(-y)
    axis.scatter((x + 0.2 * y)[order], (0.7 * y + z)[order], size, colours[order], linewidths=0)
    axis.set(title=title, aspect=1, xmargin=0.01, ymargin=0.01)
    axis.set_axis_off()


def draw_map(axis, title, grid, colours, norm=None, label=None, exaggeration=0):
    """Draw `grid` on `axis`, with a hillshade if the vertical `exaggeration` is not 0.

    With a `label`, add a colour bar and return it.
    """
    west, south, east, north = grid.rio.bounds()
    scale = plt.cm.ScalarMappable(norm or Normalize(float(grid.min()), float(grid.max())), colours)
    image = scale.to_rgba(grid.values)
    axis.imshow(
        apply_hillshade(image, grid, exaggeration) if exaggeration else image,
        extent=(west, east, south, north),
    )
    axis.set(title=title, xticks=[], yticks=[])
    if label is not None:
        return plt.colorbar(scale, ax=axis, label=label, location="bottom", shrink=0.7, aspect=30, pad=0.03)


def draw_polygons(axis, path, *, has_labels=True):
    """Draw the outlines of the polygons at `path` on `axis`, with their names if `has_labels`."""
    for row in geopandas.read_file(path).itertuples():
        axis.plot(*row.geometry.exterior.xy, "k", linewidth=0.8)
        if has_labels:
            label_xy = row.geometry.centroid.x, row.geometry.bounds[3]
            axis.text(*label_xy, row.name, ha="center", va="bottom")


def draw_drone():
    """Draw the figures of drone.md."""
    terrain, cloud = read_band("terrain.tif"), laspy.read("survey.laz")
    x, y, z = np.array(cloud.x) - drone.SITE.west, np.array(cloud.y) - drone.SITE.south, np.array(cloud.z)
    terrain_colours = plt.cm.ScalarMappable(Normalize(112, 165), "YlOrBr")
    with open_figure("raw_to_bare.jpg", 2.7, 2, sharex=True, sharey=True) as (left, right):
        # The cloud has no colours, so colour each point by the synthetic object that it lies on.
        heights_above_ground, colours = z - drone.compute_ground_height(x, y), terrain_colours.to_rgba(z)
        colours[heights_above_ground > 1] = plt.get_cmap("summer")(
            heights_above_ground[heights_above_ground > 1] / 30
        )
        colours[drone.compute_roof_height(x, y) > 0] = to_rgba("indianred")
        canopy = read_band("canopy.tif")
        light = canopy.copy(data=apply_hillshade(np.ones((*canopy.shape, 4)), canopy, 1)[..., 0])
        colours[:, :3] *= light.sel(
            x=DataArray(cloud.xyz[:, X]), y=DataArray(cloud.xyz[:, Y]), method="nearest"
        ).values[:, None]
        draw_oblique_view(left, "A raw cloud", x, y, z, colours, 0.9)
        grid_xy = np.meshgrid(terrain.x - drone.SITE.west, terrain.y - drone.SITE.south)
        colours = apply_hillshade(terrain_colours.to_rgba(terrain.values), terrain, 2).reshape(-1, 4)
        draw_oblique_view(right, "Bare earth", *map(np.ravel, (*grid_xy, terrain)), colours, 3)
        right.set_ylim(118, 288)
    with open_figure("section.png", 2.6) as axis:
        is_ground = np.array(laspy.read("classified.laz").classification) == 2
        for is_in_class, colour, label in (~is_ground, "C2", "not ground"), (is_ground, "C1", "ground"):
            is_in_section = is_in_class & (abs(y - 130) < 1)
            axis.plot(x[is_in_section], z[is_in_section], ".", color=colour, markersize=3, label=label)
        line = terrain.sel(y=drone.SITE.south + 130, method="nearest")
        axis.plot(line.x - drone.SITE.west, line, "k", linewidth=0.8, label="terrain.tif")
        axis.set(xlabel="distance (m)", ylabel="height (m)", xlim=(0, 300), ylim=(118, 165))
        axis.legend(ncols=3, markerscale=3)
    with open_figure("canopy.jpg", 3.9, 2) as (left, right):
        draw_map(left, "Canopy", read_band("canopy.tif", 1), "YlGn", label="height above the ground (m)")
        draw_map(right, "Contours, 0.5 m apart", terrain, LAND_COLOURS, Normalize(118, 142), "height (m)")
        lines = geopandas.read_file("contours.gpkg")
        lines.plot(ax=right, color="k", linewidth=np.where(lines.is_index, 1, 0.35))
        right.set(xlabel="", ylabel="")


def draw_stockpile():
    """Draw the figures of stockpile.md."""
    june = terrafit.open("yard").to_xarray().elevation
    with open_figure("stockyard.jpg", 3.4, 2) as axes:
        for axis, title, grid in zip(
            axes, ("January", "June"), (read_band("january.tif"), june), strict=True
        ):
            draw_map(axis, title, grid, "YlOrBr", Normalize(41, 56), exaggeration=1)
            draw_polygons(axis, "piles.gpkg")
    with open_figure("stock_change.jpg", 4) as axis:
        draw_map(axis, "June minus January", read_band("change.tif"), "RdBu", Normalize(-6, 6), "change (m)")
        draw_polygons(axis, "piles.gpkg")


def draw_dredging():
    """Draw the figures of dredging.md."""
    before, after = read_band("before.tif"), terrafit.open("channel").to_xarray().elevation
    with open_figure("channel.jpg", 3.1, 2) as axes:
        for axis, title, grid in zip(axes, ("Before", "After"), (before, after), strict=True):
            bar = draw_map(axis, title, -grid, "YlGnBu_r", Normalize(-12, -5), "depth (m)", exaggeration=3)
            bar.set_ticks(range(-12, -4), labels=map(str, range(12, 4, -1)))
            draw_polygons(axis, "channel.gpkg", has_labels=False)
    east, north = np.add(dredging.BOULDER_XY, dredging.SITE[:2])
    with open_figure("boulder.jpg", 3.2, 2) as (left, right):
        draw_map(
            left, "Shoal-safe contours at 6, 8 and 10 m", -read_band("after.bag"), "Blues", Normalize(4, 14)
        )
        geopandas.read_file("depths.gpkg").plot(ax=left, color="k", linewidth=0.7)
        left.annotate("boulder", (east + 3, north), (east + 25, north + 10), arrowprops={"arrowstyle": "->"})
        left.set(xlabel="", ylabel="")
        for grid, label in (before, "before"), (after, "after"):
            line = grid.sel(x=east, method="nearest")
            right.plot(line.y - dredging.SITE.south, line, label=label)
        right.hlines(dredging.DESIGN_DEPTH, 50, 110, "k", "dashed", label="design")
        right.set(title="Across the channel", xlabel="distance (m)", ylabel="depth (m)", ylim=(11, 5))
        right.legend()


def draw_compilation():
    """Draw the figure of compilation.md."""
    names = ["regional", "single beam", "LiDAR", "multibeam"]
    with open_figure("bay.jpg", 3.1, 3) as (left, middle, right):
        heights, surveys = TwoSlopeNorm(0, -30, 45), ListedColormap(plt.get_cmap("Set2").colors[:4])
        draw_map(
            left, "Surface", read_band("bay.tif"), SEA_AND_LAND_COLOURS, heights, "height (m)", exaggeration=4
        )
        bar = draw_map(middle, "Survey", read_band("bay.tif", 2), surveys, Normalize(0.5, 4.5), "")
        bar.set_ticks(range(1, 5), labels=[name.replace(" ", "\n") for name in names], fontsize=8)
        draw_map(right, "Uncertainty", read_band("bay.tif", 1), "magma_r", label="standard deviation (m)")


PAGES = {
    "drone": draw_drone,
    "stockpile": draw_stockpile,
    "dredging": draw_dredging,
    "compilation": draw_compilation,
}

if __name__ == "__main__":
    for name in sys.argv[1:] or PAGES:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            run_page(PAGE_DIRECTORY / f"{name}.md")
            PAGES[name]()
