"""Compiles HIP device code with plain clang. No GPU, and none of ROCm's headers, is needed."""

import functools
import importlib.util
import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mxfp4._core.errors import BuildError
from mxfp4._runtime.processes import run_tool

_OLDEST_CLANG = 20  # the first that knows gfx950
_SYSTEM_ROCM = "/opt/rocm"
_CLANG_UNDER_ROCM = ("llvm/bin/clang", "lib/llvm/bin/clang")
_DEVICE_ONLY = (
    *("-x", "hip", "--cuda-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib"),
    # With -c the driver would look for a linker by itself, and ziglang's cannot be found that way.
    *("-S", "-Xclang", "-emit-obj"),
)


class Toolchain(NamedTuple):
    clang: tuple[str, ...]
    linker: tuple[str, ...]
    version: str


def _package_folder(name: str) -> Path | None:
    package = importlib.util.find_spec(name)
    return Path(package.origin).parent if package and package.origin else None


def _linker_for(clang: str) -> tuple[str, ...]:
    """The lld beside a clang, or else the one on the path."""
    folder = Path(clang).resolve().parent
    if (folder / "ld.lld").exists():
        return (str(folder / "ld.lld"),)
    # The commands of AMD's wheels are scripts in the environment's bin/, with no ld.lld among them.
    # Under any other name, lld must be told which linker to be.
    if (folder / "amdlld").exists():
        return str(folder / "amdlld"), "-flavor", "gnu"
    return ("ld.lld",)


def _installations() -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
    """Commands for a clang and its linker. ziglang's is first, since the tests run its output."""
    if chosen := os.environ.get("MXFP4_CLANG"):
        names = [chosen]
    else:
        if ziglang := _package_folder("ziglang"):
            zig = str(ziglang / "zig")
            yield (zig, "clang"), (zig, "ld.lld")
        roots = os.environ.get("ROCM_PATH"), _package_folder("_rocm_sdk_core"), _SYSTEM_ROCM
        names = [f"{root}/{path}" for root in roots if root for path in _CLANG_UNDER_ROCM]
        names += "amdclang", "clang"
    for name in names:
        if clang := shutil.which(name):
            yield (clang,), _linker_for(clang)


@functools.cache
def toolchain() -> Toolchain:
    for clang, linker in _installations():
        try:
            version = run_tool([*clang, "--version"]).partition("\n")[0]
        except BuildError:
            continue
        if (major := re.search(r"clang version (\d+)", version)) and int(major[1]) >= _OLDEST_CLANG:
            return Toolchain(clang, linker, version)
    if chosen := os.environ.get("MXFP4_CLANG"):
        raise BuildError(f"MXFP4_CLANG is {chosen}, which is not clang {_OLDEST_CLANG} or later")
    raise BuildError(
        f"clang {_OLDEST_CLANG} or later was not found; run `pip install ziglang`, which brings "
        "one, or set ROCM_PATH or MXFP4_CLANG"
    )


def compile_hip(files: Mapping[str, str], main: str, options: Sequence[str]) -> bytes:
    """The code object of `files[main]`, which may include the other files."""
    clang, linker, _ = toolchain()
    try:
        with tempfile.TemporaryDirectory(prefix="mxfp4-") as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text, encoding="utf-8")
            run_tool([*clang, *_DEVICE_ONLY, *options, main, "-o", "kernel.o"], folder)
            run_tool([*linker, "-shared", "kernel.o", "-o", "kernel.hsaco"], folder)
            return Path(folder, "kernel.hsaco").read_bytes()
    except InterruptedError:
        raise
    except OSError as error:
        raise BuildError(f"{main} could not be built in a temporary folder: {error}") from None
