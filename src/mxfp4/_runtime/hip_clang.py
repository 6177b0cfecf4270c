"""Compiles HIP device code with plain clang. No GPU, and none of ROCm's headers, is needed."""

import functools
import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from mxfp4._core.errors import BuildError

_OLDEST_CLANG = 20  # the first that knows gfx950
_DEVICE_ONLY = (
    *("-x", "hip", "--cuda-device-only", "--no-gpu-bundle-output", "-nogpuinc", "-nogpulib"),
    # With -c the driver would look for a linker by itself, and ziglang's cannot be found that way.
    *("-S", "-Xclang", "-emit-obj"),
)


class Toolchain(NamedTuple):
    clang: tuple[str, ...]
    linker: tuple[str, ...]
    version: str


def _installations() -> Iterator[tuple[tuple[str, ...], tuple[str, ...]]]:
    """Commands for a clang and its linker. ziglang's is first, since the tests run its output."""
    if chosen := os.environ.get("MXFP4_CLANG"):
        names = [chosen]
    else:
        if (package := importlib.util.find_spec("ziglang")) and package.origin:
            zig = str(Path(package.origin).with_name("zig"))
            yield (zig, "clang"), (zig, "ld.lld")
        names = [f"{os.environ.get('ROCM_PATH', '/opt/rocm')}/llvm/bin/clang", "amdclang", "clang"]
    for name in names:
        if clang := shutil.which(name):
            linker = Path(clang).resolve().with_name("ld.lld")
            yield (clang,), (str(linker) if linker.exists() else "ld.lld",)


def _run_tool(*command: str, folder: str | None = None) -> str:
    try:
        result = subprocess.run(
            command, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, check=False
        )
    except OSError as error:
        raise BuildError(f"{command[0]} could not be run: {error}") from None
    if result.returncode:
        raise BuildError(f"`{' '.join(command)}` failed:\n{result.stderr.decode(errors='replace')}")
    return result.stdout.decode(errors="replace")


@functools.cache
def toolchain() -> Toolchain:
    for clang, linker in _installations():
        try:
            version = _run_tool(*clang, "--version").partition("\n")[0]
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
            _run_tool(*clang, *_DEVICE_ONLY, *options, main, "-o", "kernel.o", folder=folder)
            _run_tool(*linker, "-shared", "kernel.o", "-o", "kernel.hsaco", folder=folder)
            return Path(folder, "kernel.hsaco").read_bytes()
    except OSError as error:
        raise BuildError(f"{main} could not be built in a temporary folder: {error}") from None
