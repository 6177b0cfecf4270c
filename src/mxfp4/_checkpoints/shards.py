"""Finds the files of a checkpoint."""

import os
import re
from pathlib import Path

from mxfp4._checkpoints.files import LARGEST_HEADER_BYTES, CheckpointError, read_json

SINGLE_FILE = "model.safetensors"
INDEX = "model.safetensors.index.json"
PICKLE_SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")

_NUMBERED = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5,6})(?P<suffix>\.\w+)")
_BARE_NAME = re.compile(r"[^/\\:\0]+\.safetensors")


def series(file: Path) -> list[Path]:
    """For a name like model-00001-of-00003.gguf, all three files. Otherwise just this one."""
    if not (match := _NUMBERED.fullmatch(file.name)):
        return [file]
    files = []
    for number in range(1, int(match["count"]) + 1):
        sibling = file.with_name(
            f"{match['stem']}-{number:05}-of-{match['count']}{match['suffix']}"
        )
        if not os.path.lexists(sibling):
            raise CheckpointError(sibling, f"this shard is missing, and {file.name} needs it")
        files.append(sibling)
    return files


def _indexed(index: Path) -> dict[Path, list[str]]:
    weight_map = read_json(index, LARGEST_HEADER_BYTES).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise CheckpointError(index, "it has no 'weight_map' from tensors to files")
    shards: dict[Path, list[str]] = {}
    for tensor, name in weight_map.items():
        # Only names are checked: the Hugging Face cache is made of links to another folder.
        if not isinstance(name, str) or not _BARE_NAME.fullmatch(name):
            raise CheckpointError(
                index,
                f"it puts {tensor!r} in {name!r}, but a shard must be a .safetensors file in the "
                "index's own folder",
            )
        shards.setdefault(index.parent / name, []).append(tensor)
    for file, tensors in shards.items():
        if not os.path.lexists(file):
            raise CheckpointError(file, f"this shard is missing, and it should hold {tensors[0]!r}")
    return dict(sorted(shards.items()))


def find(folder: Path) -> dict[Path, list[str]]:
    """The folder's safetensors files, each with the tensors that an index promises of it."""
    if (folder / SINGLE_FILE).is_file():  # transformers, too, prefers it to an index
        return {folder / SINGLE_FILE: []}
    if os.path.lexists(folder / INDEX):
        return _indexed(folder / INDEX)
    files = sorted(file for file in folder.iterdir() if not file.name.startswith("."))
    if found := [file for file in files if file.suffix == ".safetensors"]:
        return {file: [] for file in sorted({*found, *series(found[0])})}
    for file in files:
        if file.suffix == ".gguf":
            raise CheckpointError(folder, f"it has no safetensors files; name a file: {file.name}")
        if file.suffix in PICKLE_SUFFIXES:
            raise pickle_refusal(file)
    raise CheckpointError(folder, "it has no safetensors files")


def pickle_refusal(file: Path) -> CheckpointError:
    return CheckpointError(file, "a pickle can run code, so it is not read; use safetensors")
