"""Writers of raster blocks to GeoTIFF, VRT, BAG, Zarr and NetCDF."""
