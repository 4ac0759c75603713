"""A hash of a source file and of all the project's files that it imports, directly or through others."""

import hashlib
import re
from functools import cache
from pathlib import Path

# Parsing every file would slow each start. A false match, as in a docstring, can only add a dependency.
_IMPORT = re.compile(r"\n[ \t]*(?:lazy +)?(?:from +([\w.]+) +)?import +(\([^)]*\)|(?:\\\n|.)+)")
_COMMENT, _NAME = re.compile(r"#.*"), re.compile(r"[\w.]+")
# Named, so that a stamp is the same in a checkout and beside installed libraries.
_KERNEL_PACKAGES = ("conditioning", "lssvm", "pipeline", "terrafit_support")


def compute_source_stamp(file: str, module: str) -> str:
    """Return a hash of the contents of `module`, which is in `file`, and of what it imports.

    Imports are followed within the directory that contains the module's top-level package, but never into
    another installed library. Neither modification times nor that directory's path affect the result.
    """
    path = Path(file)
    root = path.parents[min(module.count(".") + (path.stem == "__init__"), len(path.parents) - 1)]
    digests: dict[Path, bytes] = {}
    pending = [path]
    while pending:
        if (path := pending.pop()) not in digests:
            status = path.stat()
            digests[path], imported = _scan_file(
                path, root, module.partition(".")[0], status.st_mtime_ns, status.st_size
            )
            pending += imported
    return hashlib.sha256(b"".join(sorted(digests.values()))).hexdigest()


@cache
def _scan_file(path: Path, root: Path, package: str, *_version: int) -> tuple[bytes, list[Path]]:
    """Return the hash of `path` and the files that it imports. `_version` is only a cache key."""
    source, imported = path.read_bytes(), []
    for origin, names in _IMPORT.findall(_COMMENT.sub("", "\n" + source.decode(errors="replace"))):
        dots = len(origin) - len(origin.lstrip("."))
        directory, origin = path.parents[min(dots, len(path.parents)) - 1] if dots else root, origin[dots:]
        # In `from a import b`, b may be a module too.
        for name in [origin, *(f"{origin}.{name}".lstrip(".") for name in _NAME.findall(names))]:
            if dots or name.partition(".")[0] in (package, *_KERNEL_PACKAGES):
                imported += _find_module_files(directory, name)
    return hashlib.sha256(source).digest(), imported


@cache
def _find_module_files(directory: Path, module: str) -> list[Path]:
    """Return the module's file in a list, which is empty if the name is not a module's."""
    parent, _, name = module.rpartition(".")
    if parent and not any(file.stem == "__init__" for file in _find_module_files(directory, parent)):
        return []
    package_directory = directory.joinpath(*parent.split("."))
    return [
        file
        for file in (package_directory / f"{name}.py", package_directory / name / "__init__.py")
        if file.is_file()
    ]
