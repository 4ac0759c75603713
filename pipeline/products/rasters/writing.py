"""Writing a raster as one file, or as tiles. A new format needs an entry in `WRITERS`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pipeline.errors import TerrafitError
from pipeline.paths.outputs import (
    Output,
    check_output,
    has_receipt,
    is_unfinished,
    locate_output,
    open_draft,
    open_draft_directory,
    remove_drafts,
)
from pipeline.paths.presence import exists, is_dir
from pipeline.paths.reservation import OutputPaths
from pipeline.products.rasters.block_filter import select_occupied_windows
from pipeline.products.rasters.evaluation import BlockFill, Evaluation, RasterFill, compute_tile_indices
from pipeline.products.rasters.gridder import Gridder
from pipeline.products.rasters.layers import check_layers
from pipeline.products.rasters.layout import check_layout_inputs
from pipeline.products.rasters.product import Product
from pipeline.products.rasters.writers import bag, geotiff
from pipeline.products.rasters.writers.arrays import write_netcdf, write_zarr
from pipeline.products.rasters.writers.tiles import (
    Tile,
    get_tile_directory,
    has_only_tiles,
    plan_indexed_tiles,
    plan_tiles,
    read_tile_index,
    write_vrt,
)
from pipeline.runtime.engine import Engine
from pipeline.runtime.local_engines import InlineEngine
from pipeline.settings import GridSettings, Settings

WRITERS: dict[str, Callable[[Output, Evaluation], Any]] = {
    ".tif": geotiff.write_geotiff,
    ".tiff": geotiff.write_geotiff,
    ".zarr": write_zarr,
    ".nc": write_netcdf,
    ".bag": bag.write_bag,
}
# Each tile repeats the metadata, except tags of more characters than this, which only the VRT has. Otherwise
# a survey of thousands of files would be listed thousands of times.
MAX_TILE_TAG_LENGTH = 20_000


def plan_raster_output(output: Output, settings: Settings) -> OutputPaths:
    """Return the paths that writing `output` with `settings` creates or replaces.

    Raise `TerrafitError` for any invalid setting or path that can be detected before points are read.
    """
    output = locate_output(output)
    suffix = output.suffix.lower()
    check_layers(settings.layers)
    check_layout_inputs(settings)
    if suffix == ".bag":
        bag.check_settings(settings)
    if settings.tile_index:
        read_tile_index(settings.tile_index)
    elif not settings.tiles:
        check_output(output, WRITERS, (".zgroup", "zarr.json") * (suffix == ".zarr"))
        sidecars = [output.with_name(name) for name in geotiff.list_sidecars(output)] * (
            suffix in geotiff.SUFFIXES
        )
        return OutputPaths([output, *sidecars], sidecars)
    if suffix not in (".vrt", *geotiff.SUFFIXES):
        raise TerrafitError(f"Cannot write {output} as tiles: its name must end in .vrt or .tif.")
    directory = get_tile_directory(output)
    if (
        exists(directory)
        and not is_unfinished(directory)
        and not has_receipt(directory)
        and not (is_dir(directory) and has_only_tiles(directory, output))
    ):
        raise TerrafitError(f"{directory} contains more than earlier tiles. Move it, or give another output.")
    return OutputPaths([check_output(output.with_suffix(".vrt"), [".vrt"]), directory])


def write_product(
    engine: Engine, gridder: Gridder, product: Product, output: Output, settings: GridSettings
) -> dict[str, Any]:
    """Write `product` to `output` as one file, or as a VRT and the tiles that `settings` request.

    `gridder` computes the cells. Return the output's `path` and the entries of `RasterFill.summarize`.
    """
    output, fill = locate_output(output), RasterFill(gridder.raster)
    engine.require_shared_store(gridder.model.points.files)
    if settings.tile_index or settings.tiles:
        output = output.with_suffix(".vrt")
        tiles = (
            plan_indexed_tiles(gridder.layout, settings.tile_index)
            if settings.tile_index
            else plan_tiles(gridder.layout, settings.tiles or 0, output.stem)
        )
        _write_tiles(engine, gridder, product, output, tiles, fill)
    else:
        product = bag.convert_product(product) if output.suffix.lower() == ".bag" else product
        WRITERS[output.suffix.lower()](output, Evaluation(engine, gridder, product, fill.add))
    return {"path": str(output)} | fill.summarize()


def _write_tiles(
    engine: Engine,
    gridder: Gridder,
    product: Product,
    output: Output,
    tiles: dict[str, Tile],
    fill: RasterFill,
) -> None:
    windows, written = [tile.window for tile in tiles.values()], {}
    # A tile of zero counts is not empty.
    if None not in map(product.get_fill_value, product.layers):
        occupied = set(select_occupied_windows(engine, gridder, windows))
        tiles = {name: tile for name, tile in tiles.items() if tile.window in occupied}
    names, windows = list(tiles), [tile.window for tile in tiles.values()]
    side = max(max(window.shape) for window in windows)
    tags = {
        key: value if len(str(value)) <= MAX_TILE_TAG_LENGTH else f"see {output.name}"
        for key, value in product.tags.items()
    }
    tile_product = replace(product, tags=tags)
    with open_draft(output) as vrt, open_draft_directory(get_tile_directory(output)) as directory:
        if not engine.can_workers_access(directory):
            raise TerrafitError(
                f"The workers write the tiles, and cannot access the directory of {output}. Give an output "
                "on S3 or on a disk that they share, or write one file."
            )
        futures = (
            engine.submit("grid", _write_tile, directory / name, gridder, tile_product, tile)
            for name, tile in tiles.items()
        )
        for index, (is_written, block_fills) in engine.stream(
            "grid", futures, len(windows), compute_tile_indices(windows, side)
        ):
            written[names[index]] = is_written
            for block_fill in block_fills:
                fill.add(block_fill)
        remove_drafts(directory / name for name in names)
        write_vrt(
            vrt, product, {f"{directory.name}/{name}": tiles[name].window for name in names if written[name]}
        )


def _write_tile(
    path: Output, gridder: Gridder, product: Product, tile: Tile
) -> tuple[bool, list[BlockFill | None]]:
    """Write `tile` to `path`, unless it is empty. Cells outside the raster stay empty.

    Return whether a file was written, and the fill statistics of its blocks.
    """
    block_fills: list[BlockFill | None] = []
    gridder = replace(gridder, layout=replace(gridder.layout, clip=tile.clip))
    product = replace(product, raster=gridder.raster.crop(*tile.window.ranges))
    evaluation = Evaluation(InlineEngine(), gridder, product, block_fills.append, tile.window[:2])
    return geotiff.write_geotiff(path, evaluation, even_if_empty=False), block_fills
