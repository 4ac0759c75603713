"""The named polygons in which volumes are computed."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import starmap
from pathlib import Path
from typing import Any

import numpy as np
import shapely

from pipeline.crs.view import REPROJECTION_SEGMENT_COUNT
from pipeline.formats.shapes import load_named_polygons
from pipeline.products.rasters.layout import RasterLayout
from pipeline.products.volumes.bases import Site


def read_sites(source: Any, crs: str | None, unstated_crs: str | None = None) -> list[Site]:
    """Return a site in `crs` for each polygon feature of `source`, in order.

    `unstated_crs` is assumed if `source` states no CRS.
    """
    return list(starmap(Site, load_named_polygons(source, "--clip", crs, unstated_crs)))


def build_output_sites(layout: RasterLayout, crs: str | None, polygons: str | Path | None) -> list[Site]:
    """Return a site for each of `polygons`, or else one for the area of `layout`, in the store's `crs`."""
    if polygons:
        return read_sites(polygons, crs, layout.view.reference.crs)
    area = shapely.box(
        *layout.raster.bounds.intersection(layout.data_extent.buffer(layout.data_extent.longer_side))
    )
    if layout.clip:
        area = area.intersection(shapely.from_wkb(layout.clip))
    if layout.view.crs_pair_2d:
        edges = area.segmentize(area.length / REPROJECTION_SEGMENT_COUNT)
        area = shapely.transform(edges, lambda corners: np.column_stack(layout.view.to_store(*corners.T)))
    return [Site("", area)]


def cluster_by_distance(polygons: Sequence[Any], margin: float) -> list[list[int]]:
    """Group the indices of `polygons` that lie within twice `margin` of each other, to share one fit."""
    boxes = shapely.box(*(shapely.bounds(polygons) + np.array([-1, -1, 1, 1]) * margin).T)
    groups = defaultdict(list)
    for index, group in (
        shapely.STRtree(shapely.get_parts(shapely.union_all(boxes)))
        .query(shapely.centroid(boxes), "within")
        .T.tolist()
    ):
        groups[group].append(index)
    return list(groups.values())
