"""Compiles CUDA C++ with NVRTC, which torch's CUDA wheels bring. No GPU or toolkit is needed."""

import ctypes
import functools
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import torch

from mxfp4._core.errors import BuildError, RejectedBuildError
from mxfp4._runtime.cache import get_or_build

# Where pip puts each major version, below site-packages.
_WHEEL_FOLDERS = {13: "nvidia/cu13/lib", 12: "nvidia/cuda_nvrtc/lib"}
_OLDEST_VERSION = (12, 4)  # the first with __maxnreg__
_SERIALIZED = "wgmma.mma_async instructions are serialized"


def _library_paths() -> Iterator[Path]:
    # The driver can run what torch's own CUDA version builds, and perhaps nothing newer.
    torch_major = int((torch.version.cuda or "0").split(".")[0])
    for major in sorted(_WHEEL_FOLDERS, key=lambda major: major != torch_major):
        name = f"libnvrtc.so.{major}"
        paths = (Path(root, _WHEEL_FOLDERS[major], name) for root in sys.path)
        yield from filter(Path.is_file, paths)
        yield Path(name)  # left to the system's loader


@functools.cache
def _library() -> ctypes.CDLL:
    for path in _library_paths():
        try:
            library = ctypes.CDLL(str(path))
            if _version_of(library) < _OLDEST_VERSION:
                continue
            # NVRTC opens this companion by bare name, which finds pip's copy only once loaded.
            if path.parent != Path():
                for builtins in path.parent.glob("libnvrtc-builtins.so.*"):
                    ctypes.CDLL(str(builtins))
        except OSError:
            continue
        library.nvrtcGetErrorString.restype = ctypes.c_char_p
        return library
    raise BuildError("NVRTC 12.4 or later was not found; run `pip install nvidia-cuda-nvrtc`")


def _version_of(library: ctypes.CDLL) -> tuple[int, int]:
    major, minor = ctypes.c_int(), ctypes.c_int()
    library.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    return major.value, minor.value


def version() -> str:
    return "{}.{}".format(*_version_of(_library()))


def _strings(values: Sequence[str]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(values))(*(value.encode() for value in values))


def compile_with_log(
    files: Mapping[str, str], main: str, options: Sequence[str]
) -> tuple[bytes, str]:
    """The cubin of `files[main]`, which may include the other files, and the compiler's log."""
    library = _library()
    program = ctypes.c_void_p()

    def check(status: int, log: str = "") -> None:
        if status:
            reason = library.nvrtcGetErrorString(status).decode()
            raise BuildError(f"NVRTC {version()} could not compile {main}: {reason}\n{log}".strip())

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        check(getattr(library, f"nvrtcGet{what}Size")(program, ctypes.byref(size)))
        buffer = ctypes.create_string_buffer(size.value)
        check(getattr(library, f"nvrtcGet{what}")(program, buffer))
        return buffer.raw

    texts, names = _strings(list(files.values())), _strings(list(files))
    check(
        library.nvrtcCreateProgram(
            ctypes.byref(program), files[main].encode(), main.encode(), len(files), texts, names
        )
    )
    try:
        status = library.nvrtcCompileProgram(program, len(options), _strings(options))
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        check(status, log)
        return fetch("CUBIN"), log
    finally:
        library.nvrtcDestroyProgram(ctypes.byref(program))


def compile_cubin(files: Mapping[str, str], main: str, options: Sequence[str]) -> bytes:
    cubin, log = compile_with_log(files, main, options)
    if _SERIALIZED in log:
        # ptxas gave up on the pipeline. Such code is slow, and has been seen to be wrong.
        raise RejectedBuildError(f"NVRTC {version()} serialised wgmma in {main}:\n{log}")
    return cubin


def compile_cached(files: Mapping[str, str], main: str, options: Sequence[str]) -> bytes:
    inputs = ["nvrtc", version(), main, *options, *files, *files.values()]
    return get_or_build(
        inputs, lambda: compile_cubin(files, main, options), " ".join([main, *options])
    )
