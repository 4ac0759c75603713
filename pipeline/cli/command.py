"""What all commands share: flags generated from the settings, grouped help, and the handling of errors."""

import inspect
import json
import math
import sys
import time
import warnings
from annotationlib import get_annotations
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, NamedTuple, override

import typer
from typer.core import TyperCommand, TyperGroup

from pipeline.errors import TerrafitError, TerrafitNotice
from pipeline.paths.redaction import redact_message
from pipeline.products.summary_text import format_summary
from pipeline.runtime.process import get_exit_status, record_invocation
from pipeline.runtime.progress import set_verbosity
from pipeline.settings import Settings
from pipeline.settings.operations import Operation

COMMON_HEADING = "Common options"
COMMON_SETTINGS = ("resolution", "bounds", "layers", "crs", "date", "minus", "as_of", "clip", "interval")
# The heading of each class of settings, in the order shown. A setting falls under the class that defines it.
HEADINGS = {
    "InputSettings": "Reading the inputs",
    "DatumSettings": "Reading the inputs",
    "TransformSettings": "Reading the inputs",
    "ClassSettings": "Choosing the points",
    "SurveySettings": "Describing the survey",
    "AlignSettings": "Describing the survey",
    "ConstraintSettings": "Water and breaklines",
    "ContourSettings": "The output",
    "GridSettings": "The output",
    "FitSettings": "Tuning the fit",
    "BasisSettings": "Tuning the fit",
    "ClusterSettings": "Where it runs",
}


SETTINGS_WITHOUT_FLAG = ("client", "cluster")


def get_heading(name: str) -> str:
    """Return the help heading of the setting `name`, which is the common one by default."""
    defining_groups = (group.__name__ for group in Settings.__mro__ if name in get_annotations(group))
    return (
        COMMON_HEADING if name in COMMON_SETTINGS else HEADINGS.get(next(defining_groups, ""), COMMON_HEADING)
    )


class GroupedHelp(TyperCommand):
    """A command whose --help lists its options in groups, with the common ones first."""

    @override
    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {
            heading: [] for heading in ("Arguments", COMMON_HEADING, *HEADINGS.values())
        }
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                is_argument = parameter.param_type_name == "argument"
                sections["Arguments" if is_argument else get_heading(str(parameter.name))].append(record)
        for heading in filter(sections.get, sections):
            with formatter.section(heading):
                formatter.write_dl(sections[heading])

    @override
    def format_help_text(self, ctx: Any, formatter: Any) -> None:
        """Show the example, which is kept as the epilog, before the long list of options."""
        super().format_help_text(ctx, formatter)
        with formatter.section("Example"):
            formatter.write(f"  terrafit {self.name} {self.epilog}\n")

    @override
    def format_epilog(self, ctx: Any, formatter: Any) -> None:
        pass


class _RecordingGroup(TyperGroup):
    """Records the command line, for the provenance of stores and outputs."""

    @override
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.with_resource(record_invocation(args))
        return super().parse_args(ctx, args)


app = typer.Typer(
    cls=_RecordingGroup,
    help="Terrain surfaces from LiDAR and sonar points.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


class CommandResult(NamedTuple):
    """What a command prints: `data` with --json, and otherwise `text`."""

    data: Any
    text: str


def register_command(
    operation: Operation | None = None, *, example: str
) -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """Register a command with a flag for each setting that `operation` accepts.

    The function takes them checked as `settings`, or as `flag_values` if its arguments decide what they
    apply to. It returns a `CommandResult`, or a store's `Summary`.
    """
    flags = [
        _create_flag(name)
        for name in (operation.names if operation else ())
        if name not in SETTINGS_WITHOUT_FLAG
    ]
    if flags:
        flags.append(
            _create_parameter(
                "config", Path, typer.Option(help="A TOML file of settings. Flags override it.")
            )
        )
    output_flags = [
        _create_parameter("as_json", bool, typer.Option("--json", help="Print the result as JSON.")),
        _create_parameter(
            "verbose", bool, typer.Option("--verbose", help="Also print each step and the solver's details.")
        ),
    ]

    def register(function: Callable[..., Any]) -> Callable[..., None]:
        parameters = inspect.signature(function).parameters

        @wraps(function)
        def run(*, as_json: bool, verbose: bool, **arguments: Any) -> None:
            start, flag_values = time.monotonic(), {flag.name: arguments.pop(flag.name) for flag in flags}
            arguments |= {
                name: value.expanduser() for name, value in arguments.items() if isinstance(value, Path)
            }
            with _report_errors(), set_verbosity(verbose=bool(verbose)):
                if "flag_values" in parameters:
                    arguments["flag_values"] = flag_values
                elif operation:
                    arguments["settings"] = operation.load_settings(flag_values, **arguments)
                result = function(**arguments)
            if not isinstance(result, CommandResult):
                summary = result | {"seconds": time.monotonic() - start}
                result = CommandResult(summary, format_summary(summary, verbose=bool(verbose)))
            print(json.dumps(_replace_non_finite(result.data), indent=2) if as_json else result.text)

        argument_parameters = [p for p in parameters.values() if p.name not in ("settings", "flag_values")]
        run.__signature__ = inspect.Signature(argument_parameters + flags + output_flags)  # type: ignore[attr-defined]
        run.__annotations__ = {
            parameter.name: parameter.annotation for parameter in argument_parameters + flags + output_flags
        }
        return app.command(cls=GroupedHelp, epilog=example)(run)

    return register


def _create_flag(name: str) -> inspect.Parameter:
    """Return the parameter of the setting `name`. Its value stays text, which the settings model parses."""
    field, flag = Settings.model_fields[name], f"--{name.replace('_', '-')}"
    text = (
        field.description
        if field.default in (None, False)
        else f"{field.description} Default: {field.default}."
    )
    if field.annotation is bool:
        return _create_parameter(name, bool, typer.Option(flag, help=text))
    if name == "bounds":
        return _create_parameter(
            name, tuple[str, str, str, str], typer.Option(flag, help=text, metavar="W S E N")
        )
    return _create_parameter(
        name, str, typer.Option(flag, help=text, metavar=name.rpartition("_")[2].upper())
    )


def _create_parameter(name: str, value_type: Any, option: Any) -> inspect.Parameter:
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _replace_non_finite(value: Any) -> Any:
    """Return a value as JSON can hold it: None for NaN, and "inf" for infinity, as --max-gap takes it."""
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_replace_non_finite, value))
    if isinstance(value, float) and not math.isfinite(value):
        return None if math.isnan(value) else str(value)
    return value


@contextmanager
def _report_errors() -> Iterator[None]:
    """Turn a refusal into one line and an exit status, and print a finished job's notices."""
    try:
        # Notices wait for the summary, so that a refusal is the only message.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", TerrafitNotice)
            yield
    except (TerrafitError, OSError, MemoryError) as error:
        print(f"Error: {redact_message(str(error)) or 'out of memory.'}", file=sys.stderr)
        raise typer.Exit(1) from None
    except KeyboardInterrupt as stop:
        print("Stopped. Run the same command to resume.", file=sys.stderr)
        raise typer.Exit(get_exit_status(stop)) from None
    for message in dict.fromkeys(str(warning.message) for warning in caught):
        print(f"Warning: {message}", file=sys.stderr)
