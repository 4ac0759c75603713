"""Existence checks that raise on I/O and permission errors, which `Path` and `glob` report as absence."""

import errno
import glob
import os
import stat
from pathlib import Path
from typing import Any

# The last two result from text that is not a path, such as WKT.
NOT_FOUND_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG, errno.EINVAL)


def exists(path: Any) -> bool:
    """Return whether `path`, a local or remote location, exists."""
    return bool(_read_mode(path)) if isinstance(path, Path) else path.exists()


def is_file(path: Any) -> bool:
    """Return whether `path`, a local or remote location, is a regular file."""
    return stat.S_ISREG(_read_mode(path)) if isinstance(path, Path) else path.is_file()


def is_dir(path: Any) -> bool:
    """Return whether `path`, a local or remote location, is a directory."""
    return stat.S_ISDIR(_read_mode(path)) if isinstance(path, Path) else path.is_dir()


def expand_glob(pattern: Path) -> list[Path]:
    """Return the sorted paths that match `pattern`. Raise OSError if a directory cannot be searched."""
    for prefix in (pattern, *pattern.parents):
        for directory in glob.iglob(f"{prefix.parent}/", recursive=True):  # noqa: PTH207
            os.stat(f"{directory}.")  # noqa: PTH116 (Path drops the dot, which tests search permission)
            if glob.has_magic(prefix.name):
                os.scandir(directory).close()
    return sorted(map(Path, glob.iglob(str(pattern), recursive=True)))  # noqa: PTH207


def split_layer(text: str) -> tuple[Path, str | None]:
    """Split `text`, such as "site.gpkg:lakes", into a path and a layer name, which is None if absent."""
    file = text
    # Both the path and the layer name may contain colons.
    while file and not exists(Path(file).expanduser()):
        file = file.rpartition(":")[0]
    if file and file != text:
        return Path(file).expanduser(), text[len(file) + 1 :]
    return Path(text).expanduser(), None


def _read_mode(path: Path) -> int:
    """Return the `st_mode` of `path`, or 0 if it does not exist."""
    try:
        return path.stat().st_mode
    except ValueError:  # The path contains a null character.
        return 0
    except OSError as error:
        if error.errno not in NOT_FOUND_ERRNOS:
            raise
        return 0
