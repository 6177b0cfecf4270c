"""Compiles C++ into a shared library with the machine's own compiler, and loads it."""

import ctypes
import os
import platform
import shlex
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from mxfp4._core.errors import BuildError
from mxfp4._runtime import cache
from mxfp4._runtime.processes import run_tool
from mxfp4._runtime.sources import write_sources

_COMPILERS = ("c++", "g++", "clang++")
_INSTALL = (
    "install GCC or Clang (`apt install g++`, `dnf install gcc-c++` or `xcode-select --install`), "
    "or name one in $CXX"
)
_OPTIONS = ("-std=c++17", "-O2", "-fPIC", "-pthread", "-fvisibility=hidden", "-fno-exceptions")


def compiler() -> list[str]:
    """The command in $CXX, or else the first compiler on the path."""
    if chosen := os.environ.get("CXX", "").strip():
        try:
            command = shlex.split(chosen)
        except ValueError as error:
            raise BuildError(f"$CXX is {chosen!r}, which is not a command: {error}") from None
        if not shutil.which(command[0]):
            raise BuildError(f"$CXX is {chosen!r}, which was not found; {_INSTALL}")
        return command
    for name in _COMPILERS:
        if shutil.which(name):
            return [name]
    raise BuildError(f"no C++ compiler was found; {_INSTALL}")


def _run(command: Sequence[str]) -> str:
    return run_tool(command, advice=f"; {_INSTALL}")


def compile_cached(files: Mapping[str, str], main: str, options: Sequence[str]) -> bytes:
    """The shared library of `files[main]`, which may include the other files."""
    command = [*compiler(), *_OPTIONS, *options]

    def build() -> bytes:
        with tempfile.TemporaryDirectory(prefix="mxfp4-") as folder:
            write_sources(files, folder)
            library = Path(folder, "library.so")
            _run([*command, f"-I{folder}", "-shared", str(Path(folder, main)), "-o", str(library)])
            return library.read_bytes()

    try:
        # The predefined macros name the compiler's version, its target and every instruction set
        # that it may use. So a machine finds in a shared cache only what it would build itself.
        macros = sorted(_run([*command, "-E", "-dM", "-x", "c++", "-"]).splitlines())
        inputs = ["c++", *command, *macros, *platform.libc_ver(), main, *files, *files.values()]
        return cache.get_or_build(inputs, build, " ".join([main, *options]))
    except InterruptedError:
        raise
    except OSError as error:
        raise BuildError(f"`{command[0]}` could not compile {main}: {error}") from error


def load(library: bytes) -> ctypes.CDLL:
    """Loads a shared library. Calls into it release the GIL."""
    try:
        if hasattr(os, "memfd_create") and os.path.isdir("/proc/self/fd"):
            # This works where no writable folder may hold code. The file stays open, because the
            # loader would take another library under the same number for this one.
            descriptor = os.memfd_create("mxfp4")
            with open(descriptor, "wb", closefd=False) as file:
                file.write(library)
            return ctypes.CDLL(f"/proc/self/fd/{descriptor}")
        with tempfile.TemporaryDirectory(prefix="mxfp4-") as folder:
            path = Path(folder, "library.so")
            path.write_bytes(library)
            return ctypes.CDLL(str(path))
    except OSError as error:
        raise BuildError(f"a compiled library could not be loaded: {error}") from error
