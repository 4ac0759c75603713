"""Write docs/reference.md from the code: python docs/write_reference.py"""

import inspect
import re
from pathlib import Path

import typer

import conditioning
import lssvm
import terrafit
from pipeline.cli.app import app
from pipeline.settings import Settings

PAGE = Path(__file__).with_name("reference.md")


def format_commands():
    """Yield the Markdown lines that describe each command."""
    yield "## Commands\n"
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [p for p in command.params if p.param_type_name == "argument"]
        usage = [p.name.upper() + "..." * (p.nargs < 0) for p in arguments]
        usage = [text if p.required else f"[{text}]" for text, p in zip(usage, arguments, strict=True)]
        yield f"### `{' '.join(['terrafit', name, *usage])}`\n\n{command.help}\n"
        setting_parameters = [p for p in command.params if p.name in (*Settings.model_fields, "config")]
        for parameter in (p for p in command.params if p not in setting_parameters):
            label = parameter.name.upper() if parameter in arguments else ", ".join(parameter.opts)
            yield f"- `{label}`: {parameter.help}"
        yield (
            f"- Settings: {', '.join(f'`{p.opts[0]}`' for p in setting_parameters)}\n"
            if setting_parameters
            else ""
        )


def format_settings():
    """Yield the Markdown lines of the table of settings."""
    yield "## Settings\n"
    yield "Each is a flag (`--max-gap`), a keyword (`max_gap=`) and a key in a `--config` TOML file."
    yield "Flags and keywords override the file. `client` is a keyword only, and `cluster` has no flag.\n"
    yield "A flag, a keyword or a key in a job's table is refused if its operation does not accept it, or"
    yield "if another setting takes precedence, as `--scheduler` does over `--workers`. A `--config` file,"
    yield "a job's top-level keys and the settings of `terrafit.fit` and `terrafit.open` are defaults, of"
    yield "which each operation reads those that it needs.\n"
    yield "| Setting | Meaning |\n| --- | --- |"
    for name, field in Settings.model_fields.items():
        default = "" if field.default in (None, False) else f" Default: {field.default}."
        yield f"| `{name}` | {field.description}{default} |"


def format_signature(name, function):
    """Return `name` followed by the parameters of `function`, without annotations."""
    signature = inspect.signature(function)
    unannotated = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return f"{name}{inspect.Signature(unannotated)}"


def format_member(name, member):
    """Return a Markdown section headed `name`, with the docstring of the function or property `member`."""
    title = name if isinstance(member, property) else format_signature(name, member)
    return f"### `{title}`\n\n{inspect.getdoc(member)}\n"


def format_api():
    """Yield the Markdown lines that describe the Python packages."""
    yield "\n## `terrafit`\n\nA refusal is a `TerrafitError`, and a notice is a `TerrafitNotice` warning.\n"
    yield from (
        format_member(f"terrafit.{function.__name__}", function)
        for function in (terrafit.fit, terrafit.open, terrafit.classify)
    )
    yield from (
        format_member(f"Surface.{n}", member) for n, member in vars(terrafit.Surface).items() if n[0] != "_"
    )
    for package in (conditioning, lssvm):
        yield f"## `{package.__name__}`\n\nSee also [the guide]({package.__name__}.md).\n"
        yield "| Name | Summary |\n| --- | --- |"
        for name in sorted(package.__all__):
            member = getattr(package, name)
            title = format_signature(name, member) if inspect.isfunction(member) else name
            summary = re.sub(r"\s+", " ", (inspect.getdoc(member) or "").partition("\n\n")[0])
            yield "| `{}` | {} |".format(title, summary.replace("|", r"\|"))
        yield ""


def format_reference():
    """Return the text of the reference page."""
    heading = "# Reference\n\n`python docs/write_reference.py` writes this page from the code.\n"
    return "\n".join([heading, *format_commands(), *format_settings(), *format_api()])


if __name__ == "__main__":
    PAGE.write_text(format_reference(), encoding="utf-8")
