"""What a job file's earlier runs wrote, stored beside it so that the next run repeats only what changed."""

import os
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel, Field, ValidationError

from pipeline.errors import TerrafitError
from pipeline.paths.locations import Location, get_version, parse_location
from pipeline.paths.outputs import open_draft
from pipeline.paths.presence import exists, is_dir
from pipeline.paths.reservation import OutputPaths
from pipeline.products.rasters.writers.geotiff import GDAL_SIDECAR_SUFFIXES
from pipeline.store.keys import compute_key


class JobState(BaseModel):
    """The hashes of the inputs of each survey, the surface and each output, as of their last build."""

    surveys: dict[str, str] = Field(default_factory=dict)  # By survey ID.
    # The surveys and constraints that the job added to its store, by content, as names can be reused.
    added: set[str] = Field(default_factory=set)
    surface: str | None = None
    # For each file of each output, the output's hash and a hash of the file as it was left.
    outputs: dict[str, tuple[str, str]] = Field(default_factory=dict)

    @classmethod
    def read(cls, job_path: Path) -> JobState:
        """Return the state of the job file `job_path`, which is empty before its first run."""
        if not exists(path := get_state_path(job_path)):
            return cls()
        try:
            return cls.model_validate_json(path.read_bytes())
        except ValidationError:
            raise TerrafitError(f"{path} is damaged. Delete it, and run the job with --overwrite.") from None

    def write(self, job_path: Path) -> None:
        """Replace the state file of the job file `job_path` atomically."""
        with open_draft(get_state_path(job_path)) as draft:
            draft.write_text(self.model_dump_json(indent=1), encoding="utf-8")

    def record_output(self, output: OutputPaths, key: str) -> None:
        """Record the files that `output` now has, which were made from what `key` hashes."""
        for name in self._list_names(output.paths):
            del self.outputs[name]
        for path in filter(exists, output.paths):
            self.outputs |= {entry[0]: (key, compute_key([[entry]])) for entry in get_version(path.resolve())}

    def is_current(self, output: OutputPaths, key: str) -> bool:
        """Return whether `output` was made from what `key` hashes, and all its files are unchanged."""
        names = self._list_names(output.paths)
        return bool(names) and all(
            self.outputs[name] == (key, hash_file_versions([parse_location(name)])) for name in names
        )

    def is_unmodified_output(self, path: Location) -> bool:
        """Return whether the job wrote the file or directory `path`, and nothing changed or joined it."""
        if not is_dir(path):
            entry = self.outputs.get(str(path.resolve()))
            return entry is not None and entry[1] == hash_file_versions([path])
        # GDAL adds sidecars to the tiles that it opens.
        entries = [
            entry for entry in get_version(path.resolve()) if not entry[0].endswith(GDAL_SIDECAR_SUFFIXES)
        ]
        return bool(self._list_names([path])) and all(
            self.outputs.get(entry[0], ("", ""))[1] == compute_key([[entry]]) for entry in entries
        )

    def mark_replaceable(self, output: OutputPaths) -> OutputPaths:
        """Return `output` with the job's own files marked as replaceable.

        A sidecar that another program added to the job's own main file, such as an index, is replaceable too.
        """
        is_main_unmodified = self.is_unmodified_output(output.paths[0])
        job_files = [
            p
            for p in output.paths
            if self.is_unmodified_output(p) or (is_main_unmodified and not self._list_names([p]))
        ]
        return output._replace(replaceable=[*output.replaceable, *job_files])

    def _list_names(self, paths: Iterable[Location]) -> list[str]:
        """Return the recorded files that are among `paths`, or below one of them."""
        roots = [str(path.resolve()) for path in paths]
        prefixes = tuple(root + separator for root in roots for separator in {"/", os.sep})
        return [name for name in self.outputs if name in roots or name.startswith(prefixes)]


def hash_file_versions(paths: Iterable[Location]) -> str:
    """Return a hash that changes when any of `paths` does."""
    return compute_key([get_version(path.resolve()) for path in paths if exists(path)])


def get_state_path(job: Path) -> Path:
    """Return the path of the state file of the job file `job`."""
    return job.with_suffix(".state.json")
