"""Which settings each operation accepts, for commands, Python calls, the xarray engine and job files alike.

A setting that is given explicitly must be accepted, and must be able to take effect beside the others.
Defaults are not checked, because a `config` file, a job's top-level keys and the settings of a `Surface`
serve several operations.
"""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

from pipeline.errors import TerrafitError
from pipeline.settings import (
    AlignSettings,
    ChangeSettings,
    ConstraintSettings,
    FitSettings,
    GridSettings,
    InputSettings,
    Settings,
    SurveySettings,
)
from pipeline.settings.base import SettingsGroup
from pipeline.settings.constraints import FINDS_WATER
from pipeline.settings.outputs import RATE_LAYERS, ContourSettings, MeshSettings
from pipeline.settings.run import ClusterSettings

type Names = tuple[str, ...]


class Requirement(NamedTuple):
    """The settings in `names` take effect only if `is_met` by all the settings and the call's arguments."""

    names: Names
    is_met: Callable[[Settings, Mapping[str, Any]], object]
    condition: str  # completes "has no effect ..."


class Operation(NamedTuple):
    """The settings that an operation accepts, and the requirements that it adds to the common ones."""

    title: str
    names: Names
    requirements: tuple[Requirement, ...] = ()

    def load_settings(
        self, values: Mapping[str, Any], defaults: Mapping[str, Any] | None = None, /, **arguments: Any
    ) -> Settings:
        """Return `defaults`, overridden by any `config` file and then by `values`, or refuse a given setting.

        A value of None counts as not given. `arguments` are the call's other arguments.
        """
        settings = Settings.merge(defaults or {}, values)
        self.check_settings(settings, names := list_explicit_names(values), **arguments)
        return settings.mark_explicit(names)

    def check_settings(self, settings: Settings, names: Iterable[str], /, **arguments: Any) -> None:
        """Refuse the first of the explicit `names` that would have no effect."""
        for name in names:
            if reason := self.find_refusal(settings, name, **arguments):
                raise TerrafitError(f"{describe_setting(settings, name)} {reason}")

    def find_refusal(self, settings: Settings, name: str, /, **arguments: Any) -> str | None:
        """Return why the setting `name` would have no effect, or None if it has one."""
        if name not in self.names:
            return f"does not apply to {self.title}. Remove it. {describe_scope(name)}"
        for requirement in (*COMMON_REQUIREMENTS, *self.requirements):
            if name in requirement.names and not requirement.is_met(settings, arguments):
                return f"has no effect {requirement.condition}. Remove it, or change the other options."
        return None


def list_explicit_names(values: Mapping[str, Any]) -> list[str]:
    """Return the names of the settings that `values` sets."""
    return [name for name, value in values.items() if value is not None and name != "config"]


def describe_setting(settings: Settings, name: str) -> str:
    """Return the setting `name`, its flag and its value in `settings`, to start a message."""
    return f"The setting {name} (--{name.replace('_', '-')}) = {getattr(settings, name)}"


def describe_scope(name: str) -> str:
    """Return a sentence that lists the commands which accept the setting `name`."""
    titles = [operation.title for operation in COMMANDS.values() if name in operation.names]
    return f"It applies to {', '.join(titles)}."


def collect_names(*groups: type[SettingsGroup] | Names | str, without: Collection[str] = ()) -> Names:
    """Return the names in `groups` that are not in `without`, each once and in order."""
    names: list[str] = []
    for group in groups:
        names += (
            [group] if isinstance(group, str) else group if isinstance(group, tuple) else group.model_fields
        )
    return tuple(name for name in dict.fromkeys(names) if name not in without)


def _require_absent(names: Names, *others: str) -> Requirement:
    return Requirement(
        names,
        lambda settings, _: all(getattr(settings, other) is None for other in others),
        f"together with {' or '.join(others)}, which takes precedence",
    )


def _require_argument(names: Names, argument: str, description: str) -> Requirement:
    return Requirement(
        names, lambda _, arguments: arguments.get(argument) is not None, f"without {description}"
    )


COMMON_REQUIREMENTS = (
    _require_absent(("scheduler",), "client"),
    _require_absent(("workers", "dashboard"), "client", "scheduler"),
    _require_absent(("cluster",), "client", "scheduler", "workers"),
    _require_absent(("resolution", "bounds", "to_crs"), "like"),
    _require_absent(("tiles",), "tile_index"),
    _require_absent(("base_contour", "index_every"), "levels"),
    Requirement(
        ("tile_size", "tolerance"),
        lambda settings, _: settings.basis != "scattered",
        "with scattered centres",
    ),
    Requirement(
        ("layers", "nodata"),
        lambda _, arguments: not str(arguments.get("output")).lower().endswith(".bag"),
        "on a BAG, whose format prescribes both",
    ),
    Requirement(("model",), lambda settings, _: settings.classify != "never", "when classify is never"),
    Requirement(
        ("height_field",),
        lambda settings, _: settings.contour_lines or set(settings.water or ()) - FINDS_WATER.keys(),
        "without contour_lines or a file of water polygons",
    ),
)

CLUSTER = collect_names(ClusterSettings)
SURVEY = collect_names(InputSettings, SurveySettings)
CELLS = collect_names(
    "resolution", GridSettings, ChangeSettings, without=("layers", "tiles", "tile_index", "nodata")
)
HEIGHTS = collect_names(ChangeSettings, "clip", "max_gap", "shoal_safe", "resolution", "transform_accuracy")
CHECK_POINT_READING = ("crs", "z_offset", "columns", "input_layer", "input_nodata", "classes", "chunk_size")
VALIDATION = collect_names(CHECK_POINT_READING, "z_unit", "transform_accuracy", "accuracy")

CLUSTER_REQUIREMENT = Requirement(
    CLUSTER,
    lambda settings, _: settings.as_of or settings.minus or RATE_LAYERS.intersection(settings.layers or ()),
    "without as_of, minus or a rate, since only their fits run on workers",
)
STABLE_REQUIREMENT = Requirement(
    ("stable",), lambda settings, _: settings.minus, "without minus, since only a difference uses it"
)
ALIGN_REQUIREMENT = Requirement(("stable",), lambda settings, _: settings.align, "without align")
HEIGHT_REQUIREMENTS = (
    CLUSTER_REQUIREMENT,
    Requirement(
        ("resolution",), lambda settings, _: settings.shoal_safe, "on single heights without shoal_safe"
    ),
)
VALIDATION_REQUIREMENTS = (
    _require_argument(CHECK_POINT_READING, "checkpoints", "check points"),
    _require_argument(("accuracy",), "checkpoints", "check points"),
    _require_argument(("accuracy",), "asprs", "asprs"),
)

DEMO = Operation("demo", (*CLUSTER, "overwrite"))
RUN = Operation(
    "run", collect_names(SURVEY, ConstraintSettings, FitSettings, GridSettings, CLUSTER, "overwrite")
)
INGEST = Operation("ingest", collect_names(SURVEY, ConstraintSettings, CLUSTER))
FIT = Operation("fit", collect_names(ConstraintSettings, FitSettings, CLUSTER))
UPDATE = Operation(
    "update",
    collect_names(SURVEY, AlignSettings, ConstraintSettings, CLUSTER),
    (_require_argument(collect_names(SURVEY, AlignSettings), "inputs", "a survey to add"), ALIGN_REQUIREMENT),
)
WITHDRAW = Operation("withdraw", CLUSTER)
GRID = Operation(
    "grid",
    collect_names("resolution", GridSettings, ChangeSettings, "stable", CLUSTER, "overwrite"),
    (STABLE_REQUIREMENT,),
)
PREDICT = Operation(
    "predict",
    collect_names("crs", "columns", "input_layer", HEIGHTS, CLUSTER, "overwrite"),
    HEIGHT_REQUIREMENTS,
)
CONTOURS = Operation("contours", collect_names(ContourSettings, CELLS, CLUSTER, "overwrite"))
MESH = Operation(
    "mesh", collect_names(MeshSettings, CELLS, CLUSTER, "overwrite", without=("minus", "shoal_safe"))
)
VOLUME = Operation(
    "volume",
    collect_names(ChangeSettings, "stable", "clip", "max_gap", "transform_accuracy", CLUSTER, "overwrite"),
)
VALIDATE = Operation("validate", (*VALIDATION, *CLUSTER, "overwrite"), VALIDATION_REQUIREMENTS)
REPORT = Operation(
    "report",
    (*VALIDATION, "bounds", "minus", "stable", "clip", *CLUSTER, "overwrite"),
    VALIDATION_REQUIREMENTS,
)
LINES = Operation("lines", ("overwrite",))
WATER = Operation("water", ("overwrite",))
BLUNDERS = Operation("blunders", ("overwrite",))
CLASSIFY = Operation(
    "classify",
    collect_names(
        InputSettings, CLUSTER, "overwrite", without=("classes", "input_nodata", "z_offset", "adjust_lines")
    ),
)
COMMANDS = {
    operation.title: operation
    for operation in (
        *(DEMO, RUN, INGEST, FIT, UPDATE, WITHDRAW, GRID, PREDICT),
        *(CONTOURS, MESH, VOLUME, VALIDATE, REPORT, LINES, WATER, BLUNDERS, CLASSIFY),
    )
}


def _derive_operation(operation: Operation, title: str, *without: str) -> Operation:
    return operation._replace(title=title, names=collect_names(operation.names, without=without))


# Python calls that differ from a command, because they write no file or keep defaults for later calls.
OPEN_STORE = Operation("terrafit.open", collect_names(GRID.names, CONTOURS.names, MESH.names))
FIT_SOURCE = Operation("terrafit.fit", collect_names(RUN.names, OPEN_STORE.names))
CLASSIFY_POINTS = _derive_operation(CLASSIFY, "terrafit.classify", "overwrite")
PREDICT_ARRAYS = _derive_operation(PREDICT, "Surface.predict", "columns", "input_layer", "overwrite")
PROFILE = _derive_operation(PREDICT_ARRAYS, "Surface.profile", "crs")
VOLUME_TABLE = _derive_operation(VOLUME, "Surface.volume", "overwrite")
DATASET = Operation(
    "an xarray Dataset",
    collect_names(CELLS, "layers", "stable", CLUSTER),
    (CLUSTER_REQUIREMENT, STABLE_REQUIREMENT),
)

# The stages of a job file besides its outputs, each of which is the operation that its path selects.
JOB_SURVEY = Operation("a [[survey]] table", collect_names(SURVEY, AlignSettings), (ALIGN_REQUIREMENT,))
JOB_SURFACE = Operation("a job's surface", (*FIT.names, "overwrite"))
