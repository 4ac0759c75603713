"""The numbered states of a store, and the checksummed JSON files that record them.

Each commit writes only a patch. State N is a patch on state N & (N - 1), which is N without its lowest set
bit. A state is then rebuilt from at most log2(N) files, and the average patch spans log2(N) / 2 commits.
"""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic import ValidationError
from xxhash import xxh3_64_hexdigest

from pipeline.errors import TerrafitError
from pipeline.store.files import Files
from pipeline.store.manifest import FORMAT_VERSION, Manifest

_CHECKED_JSON_PATTERN = re.compile(r'\{"version":(\d+),"xxh3_64":"\w+","content":(.*)\}', re.DOTALL)


def encode_checked_json(content: Any) -> str:
    """Return `content` as the JSON text {"version": N, "xxh3_64": checksum, "content": ...}."""
    return _add_checksum(str(FORMAT_VERSION), json.dumps(content, separators=(",", ":")))


def write_checked_json(files: Files, name: str, content: Any) -> None:
    """Write and sync `content` as the file `name`, with a checksum."""
    files.write_bytes(name, encode_checked_json(content).encode())
    files.sync(name)


def read_checked_json(files: Files, name: str) -> Any:
    """Return the content of the file `name`. Raise DamagedStoreError if its checksum is wrong."""
    return decode_checked_json(files, name, files.read_text(name))


def decode_checked_json(files: Files, name: str, text: str) -> Any:
    """Verify and return the content of `text`, which was read from the file `name`."""
    if (
        not (match := _CHECKED_JSON_PATTERN.fullmatch(text.strip()))
        or _add_checksum(*match.groups()) != match[0]
    ):
        raise files.make_damage_error(f"{name} does not match its checksum")
    return json.loads(match[2])


def _add_checksum(version: str, content: str) -> str:
    """Wrap `content` with its checksum. `version` is at the top level, where format 1 readers expect it."""
    checksum = xxh3_64_hexdigest((version + content).encode())
    return f'{{"version":{version},"xxh3_64":"{checksum}","content":{content}}}'


def get_manifest_path(state_number: int) -> str:
    """Return the path in the store of the file of state `state_number`."""
    return f"manifests/{state_number}.json"


def list_state_numbers(files: Files) -> list[int]:
    """Return the numbers of the states that have a file, oldest first."""
    return parse_state_numbers(files.list_names("manifests"))


def parse_state_numbers(file_names: Iterable[str]) -> list[int]:
    """Return the numbers of the states among the `file_names` of manifests/, oldest first."""
    stems = (name.removesuffix(".json") for name in file_names)
    return sorted(int(stem) for stem in stems if stem.isdecimal())


def read_state(files: Files, state_number: int) -> Manifest:
    """Return state `state_number`, converted to the current format."""
    try:
        fields = _apply_patches(list(_read_chain(files, state_number)))
        return Manifest.model_validate(_upgrade_manifest(fields))
    except ValidationError, LookupError, TypeError:
        raise files.make_damage_error(f"{get_manifest_path(state_number)} is not a valid manifest") from None


def list_chain_numbers(files: Files, state_number: int) -> list[int]:
    """Return the numbers of the files that state `state_number` is rebuilt from."""
    return [entry["number"] for entry in _read_chain(files, state_number)]


def write_state(files: Files, state_number: int, manifest: Manifest) -> bool:
    """Write `manifest` as `state_number`. Return False, and change nothing, if that state exists."""
    fields, base = manifest.model_dump(mode="json"), state_number & (state_number - 1)
    entry: dict[str, Any] = {"version": FORMAT_VERSION}
    chain = [link for link in _read_chain(files, state_number - 1) if link["number"] <= base] if base else []
    # A patch is never based on an older format, whose conversion may change.
    if chain and (chain[0]["number"], chain[0]["version"]) == (base, FORMAT_VERSION):
        entry |= {"base": base, "patch": list(_compute_patch(_apply_patches(chain), fields, []))}
    else:
        entry["state"] = fields
    return files.create_text(get_manifest_path(state_number), encode_checked_json(entry))


def _read_chain(files: Files, state_number: int | None) -> Iterator[dict[str, Any]]:
    """Yield the entry of `state_number`, then that of its base, and so on back to a complete state."""
    while state_number:
        entry = _read_entry(files, get_manifest_path(state_number))
        yield entry | {"number": state_number}
        state_number = entry.get("base")


def _read_entry(files: Files, name: str) -> dict[str, Any]:
    """Return the complete state or the patch in the manifest file `name`."""
    text = files.read_text(name)
    try:
        entry: dict[str, Any] = json.loads(text)
        if "content" in entry or "xxh3_64" in entry:
            entry = decode_checked_json(files, name, text)
        elif entry["version"] == 1:
            return {"version": 1, "state": entry}
        if entry["version"] > FORMAT_VERSION:
            raise TerrafitError(
                f"The store {files.root} has format version {entry['version']}, and this terrafit reads "
                f"up to version {FORMAT_VERSION}. Upgrade terrafit."
            )
        return entry
    except json.JSONDecodeError, KeyError, TypeError:
        raise files.make_damage_error(f"{name} is not a valid manifest") from None


def _apply_patches(chain: list[dict[str, Any]]) -> dict[str, Any]:
    """Apply the patches in `chain`, oldest first, to its complete state in place, and return that."""
    fields: dict[str, Any] = chain[-1]["state"]
    for entry in chain[-2::-1]:
        for (*path, key), operation, value in entry["patch"]:
            parent = fields
            for step in path:
                parent = parent[step]
            if operation == "set":
                parent[key] = value
            elif operation == "remove":
                del parent[key]
            else:
                start, stop, items = value
                parent[key][start:stop] = items
    return fields


def _compute_patch(old: Any, new: Any, path: list[str]) -> Iterator[tuple[list[str], str, Any]]:
    """Yield the (path, operation, value) that turn one JSON value into another."""
    if old == new:
        return
    if isinstance(old, dict) and isinstance(new, dict):
        yield from (([*path, key], "remove", None) for key in old if key not in new)
        for key, value in new.items():
            if key in old:
                yield from _compute_patch(old[key], value, [*path, key])
            else:
                yield [*path, key], "set", value
    elif isinstance(old, list) and isinstance(new, list):
        start = _count_common_prefix(old, new)
        end = _count_common_prefix(old[start:][::-1], new[start:][::-1])
        yield path, "splice", (start, len(old) - end, new[start : len(new) - end])
    else:
        yield path, "set", new


def _count_common_prefix(first: list[Any], second: list[Any]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))


def _upgrade_manifest(fields: dict[str, Any]) -> dict[str, Any]:
    """Convert the `fields` of a manifest of any format to the current keys, in place, and return them."""
    for upgrade in (_upgrade_format_1, _upgrade_format_2)[fields["version"] - 1 :]:
        upgrade(fields)
    return fields


def _upgrade_format_1(fields: dict[str, Any]) -> None:
    for survey in fields["surveys"]:
        # A survey with classes kept only the x and y of the returns that it did not fit.
        survey |= {
            "format": 1,
            "folder": f"surveys/{survey['id']}",
            "has_every_return": not survey["classes"],
        }
        survey["soundings"] = survey["reference"]["positive"] == "down" or 40 in (survey["classes"] or ())
        survey["nonground"] = survey.pop("cover")
    fields["finds_water"] = False  # so that its heights stay as they were, until `fit --water auto`
    frames = [fields["frame"]]
    if fit := fields["fit"]:
        # Its finer lattices are zones that correct the main one.
        if finer := fit.pop("details"):
            main = {
                "frame": fields["frame"],
                "level": 0,
                "top_level": fit["top_level"],
                "pages": fit["pages"],
            }
            fit["zones"] = [main, *finer]
            frames += [zone["frame"] for zone in finer]
        if scattered := fit.pop("scattered"):
            fit["state"] = {name: scattered.pop(name) for name in ("key", "unit", "trend")}
            fit["choices"] = scattered
    for frame in filter(None, frames):
        frame["noise"] = frame.pop("scatter")


def _upgrade_format_2(fields: dict[str, Any]) -> None:
    for survey in fields["surveys"]:
        if survey["classes"] and survey["has_every_return"]:
            survey["attributes"] = ["labels", "returns"] if survey.get("found_ground") else ["returns"]
    if fit := fields["fit"]:
        fit["basis"] = fields["frame"]["requested"]["basis"]
