"""Which of a model's files, besides its weights, it may need: tokeniser, templates, card and so on.

Their names follow no rule, so a file is wanted unless it is known to be something else.
"""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

WEIGHTS = (
    ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".ggml", ".onnx", ".onnx_data", ".h5",
    ".keras", ".msgpack", ".ot", ".tflite", ".mlmodel", ".nemo", ".npz", ".distcp",
)  # fmt: skip
_CODE = (".py", ".pyc", ".ipynb", ".sh", ".so", ".pkl", ".pickle")
_MEDIA = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".svg", ".pdf", ".mp4", ".zip", ".tar")
_DATA = (".jsonl", ".ndjson", ".parquet", ".arrow")
_LARGEST_BYTES = 100_000_000  # beyond any tokeniser: weights of another kind, or data
# sentence-transformers keeps each later stage, with its weights, in a folder such as 2_Dense.
_STAGE = re.compile(r"\d+_[A-Z]\w*")


def is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))


def is_index(name: str) -> bool:
    return name.endswith(tuple(f"{suffix}.index.json" for suffix in WEIGHTS))


def files_in(folder: Path) -> list[str]:
    """All that is below the folder. Hidden, linked and unreadable folders are not entered."""
    found: list[Path] = []
    errors: list[OSError] = []
    for parent, folders, files in os.walk(folder, onerror=errors.append):
        leaves = {name for name in folders if name[0] == "." or Path(parent, name).is_symlink()}
        folders[:] = set(folders) - leaves
        found += [Path(parent, name) for name in (*files, *leaves)]
    found += [Path(error.filename) for error in errors]
    return sorted(path.relative_to(folder).as_posix() for path in found)


def companions(sizes: Mapping[str, int]) -> list[str]:
    """Those of a model's files that should travel with its weights, given each one's size."""
    paths = [PurePosixPath(name) for name in sizes if not is_hidden(name)]
    # Folders such as onnx/, original/ and checkpoint-500/ hold another copy of the model.
    copies = {path.parts[0] for path in paths if path.suffix in WEIGHTS}

    def is_wanted(path: PurePosixPath) -> bool:
        suffix = path.suffix.lower()
        if len(path.parts) > 1 and _STAGE.fullmatch(path.parts[0]):
            return suffix not in _CODE
        is_other = suffix in (*WEIGHTS, *_CODE, *_MEDIA, *_DATA) or is_index(path.name)
        return not is_other and path.parts[0] not in copies and sizes[str(path)] <= _LARGEST_BYTES

    return [str(path) for path in paths if is_wanted(path)]


def as_plain_utf8(file: Path) -> bytes | None:
    """The contents of a JSON file or template that has a byte-order mark or is not in UTF-8.

    transformers cannot read such JSON, and would put a template's mark into every prompt.
    """
    if file.suffix not in (".json", ".jinja") or not file.is_file():
        return None
    with file.open("rb") as stream:
        encoding = json.detect_encoding(stream.read(4))
    return None if encoding == "utf-8" else file.read_bytes().decode(encoding, "replace").encode()
