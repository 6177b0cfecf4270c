"""Compiles CUDA C++ with NVRTC, which torch's CUDA wheels bring. No GPU or toolkit is needed."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from types import ModuleType
from typing import Any

from mxfp4._core.errors import BuildError, RejectedBuildError
from mxfp4._runtime.cache import get_or_build

_OLDEST_VERSION = (12, 4)  # the first with __maxnreg__
_SERIALIZED = "wgmma.mma_async instructions are serialized"
_MISSING = "NVRTC 12.4 or later was not found; run `pip install cuda-bindings nvidia-cuda-nvrtc`"


@functools.cache
def _library() -> ModuleType:
    """cuda-bindings prefers the NVRTC that torch has loaded, whose builds the driver can run."""
    try:
        from cuda.bindings import nvrtc

        library: ModuleType = nvrtc
        _, major, minor = library.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise BuildError(_MISSING) from error
    if (major, minor) < _OLDEST_VERSION:
        raise BuildError(_MISSING)
    return library


def version() -> str:
    return "{1}.{2}".format(*_library().nvrtcVersion())


def _encoded(texts: Iterable[str]) -> list[bytes]:
    return [text.encode() for text in texts]


def compile_with_log(
    files: Mapping[str, str], main: str, options: Sequence[str]
) -> tuple[bytes, str]:
    """The cubin of `files[main]`, which may include the other files, and the compiler's log."""
    library = _library()

    def check(status: Any, *results: Any, log: str = "") -> Any:
        if status != library.nvrtcResult.NVRTC_SUCCESS:
            fault = f"NVRTC {version()} could not compile {main}: {status.name}\n{log}"
            raise BuildError(fault.strip())
        return results[0] if results else None

    def fetch(what: str) -> bytes:
        buffer = bytearray(check(*getattr(library, f"nvrtcGet{what}Size")(program)))
        check(*getattr(library, f"nvrtcGet{what}")(program, buffer))
        return bytes(buffer)

    texts, names = _encoded(files.values()), _encoded(files)
    program = check(
        *library.nvrtcCreateProgram(files[main].encode(), main.encode(), len(files), texts, names)
    )
    try:
        (status,) = library.nvrtcCompileProgram(program, len(options), _encoded(options))
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        check(status, log=log)
        return fetch("CUBIN"), log
    finally:
        library.nvrtcDestroyProgram(program)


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
