"""Helpers that the CRS tests share."""

import struct

import laspy


def make_geokey_vlr(keys):
    numbers = [1, 1, 0, len(keys), *(n for key, value in keys.items() for n in (key, 0, 1, value))]
    return laspy.VLR("LASF_Projection", 34735, record_data=struct.pack(f"<{len(numbers)}H", *numbers))


def get_epsg_codes(crs):
    return [part.to_epsg() for part in crs.sub_crs_list or [crs]]
