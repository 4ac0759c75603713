"""Opening a store, and committing a new state of it.

A marker file shows that a survey was committed even if its manifest is later deleted. Without one, such a
survey looks like the uncommitted work of an interrupted job, which is freed. A marker contains the survey's
name. It is written after the commit that adds the survey, and removed before the commit that drops it, so a
crash never leaves one for a survey that the newest state does not name.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from pipeline.errors import TerrafitError, emit_notice
from pipeline.paths.locations import ReadOnlyPath, parse_location
from pipeline.paths.presence import exists, is_dir
from pipeline.store.files import (
    DIRECTORIES,
    LEGACY_DIRECTORIES,
    LOCK,
    PENDING,
    SCRATCH,
    SCRATCH_MARKER,
    Files,
)
from pipeline.store.history import parse_state_numbers, read_state, write_state
from pipeline.store.manifest import FORMAT_VERSION, Manifest

MARKER_SUFFIX = ".survey"


def get_marker_path(survey_directory: str) -> str:
    """Return the path in the store of the marker for `survey_directory`, which is "surveys/ID"."""
    return f"manifests/{survey_directory.removeprefix('surveys/')}{MARKER_SUFFIX}"


def parse_marked_directories(file_names: Iterable[str]) -> set[str]:
    """Return the survey directories that have a marker among the `file_names` of manifests/."""
    return {
        f"surveys/{name.removesuffix(MARKER_SUFFIX)}" for name in file_names if name.endswith(MARKER_SUFFIX)
    }


def get_survey_directories(manifest: Manifest) -> set[str]:
    """Return the path in the store of each segment of each survey of `manifest`."""
    return {segment.folder for survey in manifest.surveys for segment in survey.get_segments()}


def write_markers(files: Files, manifest: Manifest, marked: set[str]) -> None:
    """Write a marker for each survey directory of `manifest` that is not in `marked`."""
    for survey in manifest.surveys:
        for directory in {segment.folder for segment in survey.get_segments()} - marked:
            files.create_text(get_marker_path(directory), repr(survey.name))


class Store:
    """A store's files, and the newest state that it had when opened or last committed."""

    def __init__(self, files: Files) -> None:
        self.files = files
        file_names = files.list_names("manifests")
        self.state_number = max(parse_state_numbers(file_names), default=0)
        self.marked_directories = parse_marked_directories(file_names)
        self.manifest = read_state(files, self.state_number) if self.state_number else Manifest()

    @classmethod
    def open(cls, path: str | Path) -> Store:
        """Open the store at `path` for reading. Raise TerrafitError if there is none."""
        store = cls(open_files(path))
        if not store.state_number and store.marked_directories:
            names = ", ".join(map(store.read_marked_name, sorted(store.marked_directories)))
            raise store.files.make_damage_error(f"the manifest that added {names} is missing")
        if not store.state_number:
            raise TerrafitError(f"There is no terrafit store at {path}. `terrafit run --store` makes one.")
        store.report_orphaned_surveys()
        return store

    @classmethod
    @contextmanager
    def open_for_writing(cls, files: Files) -> Iterator[Store]:
        """Lock and open the store in `files`, creating it if necessary.

        An interrupted job leaves its resumable work. Otherwise a new store with no commit is removed.
        """
        is_new = not exists(files.root)
        if not is_new and not _is_usable_as_store(files):
            raise TerrafitError(f"{files.root} exists and is not a terrafit store. Choose another path.")
        files.make_directory("manifests")
        with files.acquire_lock():
            store, is_finished = cls(files), True
            store.report_orphaned_surveys()
            files.remove(SCRATCH)
            for directory in DIRECTORIES:
                files.make_directory(directory)
            try:
                yield store
            except BaseException as error:
                is_finished = isinstance(error, TerrafitError) or not files.list_names(PENDING)
                raise
            finally:
                files.remove(SCRATCH)
                if is_finished:
                    files.remove(PENDING)
                    if not files.list_names("manifests"):
                        for name in ("",) if is_new else (*DIRECTORIES, LOCK):
                            files.remove(name)

    def commit(self, manifest: Manifest) -> None:
        """Make `manifest` the current state. All that it names must already be synced."""
        manifest = manifest.replace(version=FORMAT_VERSION)
        directories = get_survey_directories(manifest)
        for directory in get_survey_directories(self.manifest) - directories:
            self.files.remove(get_marker_path(directory))
            self.marked_directories.discard(directory)
        if not write_state(self.files, self.state_number + 1, manifest):
            raise TerrafitError(f"Another job changed {self.files.root} first. Run this command again.")
        self.state_number, self.manifest = self.state_number + 1, manifest
        write_markers(self.files, manifest, self.marked_directories)
        self.marked_directories |= directories

    def read_marked_name(self, directory: str) -> str:
        """Return the quoted name of the survey in `directory`, which is one of `marked_directories`."""
        return self.files.read_text(get_marker_path(directory))

    def report_orphaned_surveys(self) -> None:
        """Emit a notice for each survey that was committed by a manifest which is now missing."""
        for directory in sorted(self.marked_directories - get_survey_directories(self.manifest)):
            if self.files.list_names(directory):
                name = self.read_marked_name(directory)
                emit_notice(
                    f"The survey {name} is not part of {self.files.root}, because the manifest that added it "
                    f"is missing. Its points are kept in {directory}. Restore the manifest from a copy "
                    "before changing the store, or else delete that directory and ingest the survey again."
                )


def open_files(path: str | Path) -> Files:
    """Return the files of the store at `path`, made absolute for use by workers."""
    if isinstance(root := parse_location(path), ReadOnlyPath):
        raise TerrafitError(f"Cannot use {root} as a store. Give a directory, or s3://BUCKET/PREFIX.")
    return Files(root.absolute() if isinstance(root, Path) else root)


def _is_usable_as_store(files: Files) -> bool:
    """Return True for a store, an empty directory, or a killed job's store with no commit."""
    if not is_dir(files.root):
        return False
    names = set(files.list_names(""))
    is_partial = bool({"manifests", LOCK, PENDING} & names) and names <= {
        *DIRECTORIES,
        *LEGACY_DIRECTORIES,
        LOCK,
        SCRATCH_MARKER,
    }
    return not names or is_partial or Store(files).state_number > 0
