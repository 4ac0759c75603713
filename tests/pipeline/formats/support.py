"""Test data and file writers that the format tests share."""

import json
import zipfile

import geopandas
import numpy as np
import pyarrow as pa
import rasterio
import rasterio.shutil
import shapely

from pipeline.spatial.columns import XY
from tests.pipeline.support import CELL_U, CELL_V, SOUTH, WEST, compute_plane, sample_randomly, write_las

PLANE_POINTS = sample_randomly(compute_plane, 1000).round(3)
POINT_LAYER = geopandas.GeoDataFrame({"id": range(1000)}, geometry=shapely.points(PLANE_POINTS), crs=32610)


def write_plane_raster(path, driver="GTiff"):
    """Write the plane as a raster in the format `driver`, with nodata in the first cell."""
    heights = compute_plane(CELL_U, CELL_V).astype("float32")
    heights[0, 0] = -5
    profile = {
        "crs": "EPSG:32610",
        "transform": rasterio.Affine(1, 0, WEST, 0, -1, SOUTH + 100),
        "nodata": -5,
    }
    with rasterio.open(
        geotiff_path := path.with_name(".plain.tif"), "w", "GTiff", 100, 100, 1, dtype="float32", **profile
    ) as raster:
        raster.write(heights, 1)
    rasterio.shutil.copy(geotiff_path, path, driver=driver)
    return path


def write_zip(path, directory):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for file in sorted(directory.rglob("*")):
            archive.write(file, file.relative_to(directory.parent))
    return path


def write_ply(path, points, ply_format="binary_little_endian", newline="\n"):
    """Write a mesh, with an element before its vertices and faces after them."""
    header = f"""ply
format {ply_format} 1.0
comment made for a test
element camera 1
property float view
element vertex {len(points)}
property uchar red
property double x
property double y
property float64 z
property float scalar_Classification
element face 2
property list uchar int vertex_indices
end_header
"""
    if ply_format == "ascii":
        body = "7\n" + "".join(f"9 {x} {y} {z} 2 \n" for x, y, z in points) + "3 0 1 2 5\n" * 2
        path.write_text(header + body, newline=newline)
    else:
        dtype = np.dtype("u1,f8,f8,f8,f4").newbyteorder("<" if "little" in ply_format else ">")
        vertices = np.array([(9, *point, 2) for point in points], dtype)
        path.write_bytes(header.replace("\n", newline).encode() + bytes(4) + vertices.tobytes() + bytes(26))
    return path


def write_ept(directory, points, data_type="laszip", classes=2, *, withheld=False, point_format=6):
    """Write a root node of every 50th point, and 16 nodes two levels down that each have their own page."""
    for name in ("ept-data", "ept-hierarchy"):
        (directory / name).mkdir(parents=True)
    cells = ((points[:, XY] - (WEST, SOUTH)) // 100).astype(int).clip(0, 3)
    keys = np.array([f"2-{column}-{row}-0" for column, row in cells])
    keys[::50] = "0-0-0-0"
    root_page = {}
    for key in np.unique(keys).tolist():
        node_points = points[keys == key]
        (directory / f"ept-hierarchy/{key}.json").write_text(json.dumps({key: len(node_points)}))
        root_page[key] = len(node_points) if key == "0-0-0-0" else -1
        if data_type == "laszip":
            node_classes, node_withheld = (
                np.broadcast_to(field, len(points))[keys == key] for field in (classes, withheld)
            )
            write_las(
                directory / f"ept-data/{key}.laz",
                node_points,
                node_classes,
                withheld=node_withheld,
                point_format=point_format,
            )
            continue
        packed = np.rint((node_points - (WEST, SOUTH, 0)) * 1000).astype("<i4").tobytes()
        content = packed if data_type == "binary" else pa.compress(packed, "zstd", asbytes=True)
        (directory / f"ept-data/{key}.{'bin' if data_type == 'binary' else 'zst'}").write_bytes(content)
    (directory / "ept-hierarchy/0-0-0-0.json").write_text(json.dumps(root_page))
    schema = [
        {"name": name, "type": "signed", "size": 4, "scale": 0.001, "offset": offset}
        for name, offset in zip("XYZ", (WEST, SOUTH, 0), strict=True)
    ]
    metadata = {
        "bounds": [WEST, SOUTH, 0, WEST + 400, SOUTH + 400, 400],
        "dataType": data_type,
        "schema": schema,
    }
    metadata |= {"points": len(points), "srs": {"authority": "EPSG", "horizontal": "32610"}}
    (directory / "ept.json").write_text(json.dumps(metadata))
    return directory / "ept.json"
