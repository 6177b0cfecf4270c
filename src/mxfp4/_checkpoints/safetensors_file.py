"""Lists the tensors of one safetensors file."""

import math
import re
from functools import partial
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from mxfp4._checkpoints.files import CheckpointError, Stored, file_size


def _bits(dtype: str) -> int:
    digits = re.search(r"\d+", dtype)
    return int(digits[0]) if digits else 8  # BOOL


def _nbytes(dtype: str, shape: tuple[int, ...]) -> int:
    return math.prod(shape) * _bits(dtype) // 8


def _read(handle: safe_open, file: Path, name: str) -> Tensor:
    try:
        tensor: Tensor = handle.get_tensor(name)  # type: ignore[no-untyped-call]
    except SafetensorError as error:
        raise CheckpointError(file, f"{name!r} cannot be read: {error}") from None
    return tensor


def scan(file: Path) -> tuple[list[Stored], dict[str, str]]:
    """The file's tensors and its metadata."""
    file_size(file)
    try:
        # Unlike a memory map, this gives tensors that own their memory: they outlive changes to
        # the file, and a tensor that has been dropped no longer counts against the process.
        handle = safe_open(file, "pt", backend="pread")
    except SafetensorError as error:
        raise CheckpointError(
            file,
            f"it is not a valid safetensors file ({error}); it may be truncated, or a pointer "
            "that `git lfs pull` would replace",
        ) from None
    tensors = []
    for name in handle.keys():  # type: ignore[no-untyped-call]  # noqa: SIM118
        view = handle.get_slice(name)  # type: ignore[no-untyped-call]
        dtype, shape = view.get_dtype(), tuple(view.get_shape())
        if _bits(dtype) < 8:
            raise CheckpointError(file, f"{name!r} has the type {dtype}; store its bytes as U8")
        read = partial(_read, handle, file, name)
        tensors.append(Stored(file, name, dtype, shape, _nbytes(dtype, shape), read))
    return tensors, handle.metadata() or {}  # type: ignore[no-untyped-call]
