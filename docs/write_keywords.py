"""Write the TypedDicts of the Python interface's keywords: python docs/write_keywords.py"""

import datetime as dt
import inspect
import json
from annotationlib import Format
from pathlib import Path
from typing import Annotated, Literal, Union, get_args, get_origin

import terrafit
from pipeline.settings import Settings, operations
from pipeline.workflows.write import KINDS

MODULE = Path(__file__).parents[1] / "pipeline/settings/keywords.py"
HEADER = '''"""Each Python call's keywords, for editors. `python docs/write_keywords.py` writes this."""

import datetime as dt
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

lazy import xarray as xr
'''
Surface = terrafit.Surface
CALLS = {
    "FitKeywords": (terrafit.fit, [operations.FIT_SOURCE]),
    "OpenKeywords": (terrafit.open, [operations.OPEN_STORE]),
    "ClassifyKeywords": (terrafit.classify, [operations.CLASSIFY_POINTS]),
    "PredictKeywords": (Surface.predict, [operations.PREDICT_ARRAYS]),
    "DatasetKeywords": (Surface.to_xarray, [operations.DATASET]),
    "VolumeKeywords": (Surface.volume, [operations.VOLUME_TABLE]),
    "ProfileKeywords": (Surface.profile, [operations.PROFILE]),
    "ContoursKeywords": (Surface.contours, [operations.CONTOURS]),
    "MeshKeywords": (Surface.mesh, [operations.MESH]),
    "ValidateKeywords": (Surface.validate, [operations.VALIDATE]),
    "WriteKeywords": (Surface.write, [kind.operation for kind in KINDS.values()]),
    "UpdateKeywords": (Surface.update, [operations.UPDATE]),
    "WithdrawKeywords": (Surface.withdraw, [operations.WITHDRAW]),
    "FoldKeywords": (Surface.fold, [operations.FIT]),
}
# The settings whose validators convert from types that the field's annotation does not show.
INPUT_TYPES = {
    **dict.fromkeys(("client", "crs", "to_crs"), "Any"),
    **dict.fromkeys(
        ("water", "breaklines", "coastline", "contour_lines", "exclude", "keep", "stable"), "Any"
    ),
    "as_of": "str | dt.date | None",
    "minus": "str | float | dt.date | Path | xr.DataArray | None",
    "like": "str | Path | xr.DataArray | xr.Dataset | None",
    "classify": 'Literal["auto", "always", "never"] | bool | None',
    "soundings": 'Literal["auto", "yes", "no"] | bool | None',
    "adjust_lines": 'Literal["auto", "no"] | bool | None',
    "bounds": "Sequence[float] | None",
    "columns": "str | Sequence[str | int] | Mapping[str, str | int] | None",
    "z_unit": "str | None",
    "memory": "int | str | None",
    "cluster": "Mapping[str, Any] | None",
}
PLAIN_TYPES = {Path: ["str", "Path"], dt.datetime: ["str", "dt.date"], type(None): []}


def list_input_types(annotation):
    """Return the source text of each type that a field with this annotation accepts, except None."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return list_input_types(arguments[0])
    if origin is Union:
        return [text for argument in arguments for text in list_input_types(argument)]
    if origin is Literal:
        return [f"Literal{json.dumps(arguments)}"]
    if origin is tuple:
        (item,) = list_input_types(arguments[0])
        return [f"Sequence[{item}]", item, "str"]
    return PLAIN_TYPES.get(annotation, [annotation.__name__])


def format_type(name):
    """Return the source text of the type that the setting `name` accepts."""
    if name in INPUT_TYPES:
        return INPUT_TYPES[name]
    return " | ".join(dict.fromkeys([*list_input_types(Settings.model_fields[name].annotation), "None"]))


def format_module():
    """Return the source text of the module, with one TypedDict for each of `CALLS`."""
    lines = [HEADER]
    for class_name, (function, accepted) in CALLS.items():
        parameters = inspect.signature(function, annotation_format=Format.STRING).parameters
        names = operations.collect_names(*(operation.names for operation in accepted), without=parameters)
        lines += ["", f"class {class_name}(TypedDict, total=False):", "    config: str | Path | None"]
        lines += [*(f"    {name}: {format_type(name)}" for name in names), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    MODULE.write_text(format_module(), encoding="utf-8")
