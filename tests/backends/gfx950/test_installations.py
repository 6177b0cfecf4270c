"""ROCm as people install it: the search for a compiler, and for torch's own HIP runtime."""

import ctypes
import functools
import importlib.machinery
import importlib.util
import shlex
import subprocess
import sys
import textwrap

import pytest
import torch

import mxfp4
from mxfp4._backends.gfx950 import build
from mxfp4._backends.gfx950.launches import quantize_program
from mxfp4._core.errors import BuildError
from mxfp4._runtime import hip_clang, hip_runtime
from tests.backends.gfx950.emulator import Kernel
from tests.support import assert_same_bytes


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def tools(monkeypatch, tmp_path):
    """Scripts that run a real clang and lld, on a machine that now seems to have neither."""
    clang, linker, _ = hip_clang.toolchain()
    monkeypatch.setattr(hip_clang, "toolchain", functools.cache(hip_clang.toolchain.__wrapped__))
    site = [str(tmp_path / "site-packages")]
    find = functools.partial(importlib.machinery.PathFinder.find_spec, path=site)
    monkeypatch.setattr(importlib.util, "find_spec", find)
    monkeypatch.setattr(hip_clang, "_SYSTEM_ROCM", str(tmp_path / "opt"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.delenv("ROCM_PATH", raising=False)
    monkeypatch.delenv("MXFP4_CLANG", raising=False)
    link = f'exec {shlex.join(linker)} "$@"'
    return {
        "clang": f'exec {shlex.join(clang)} "$@"',
        "ld.lld": link,
        # Like the real one, it refuses to guess which linker it is.
        "lld": f'[ "$1 $2" = "-flavor gnu" ] || exit 1\nshift 2\n{link}',
    }


@pytest.mark.parametrize(
    "found_by", ["package", "package beside commands", "commands", "MXFP4_CLANG", "ROCM_PATH"]
)
def test_the_compiler_of_amds_wheels(tools, monkeypatch, tmp_path, found_by):
    root = tmp_path / ("site-packages" if "package" in found_by else "an env") / "_rocm_sdk_core"
    for name, body in tools.items():
        script(root / "lib/llvm/bin" / name, body)
    (root / "__init__.py").touch()
    if found_by not in ("package", "ROCM_PATH"):
        for name in "clang", "lld":
            script(tmp_path / "bin" / f"amd{name}", f'exec "{root}/lib/llvm/bin/{name}" "$@"')
    if variable := {"MXFP4_CLANG": "amdclang", "ROCM_PATH": str(root)}.get(found_by):
        monkeypatch.setenv(found_by, variable)

    options = quantize_program(torch.bfloat16, 1, 32, "even").kernels[0].options
    code = hip_clang.compile_hip(build.sources(), "quantize.hip", options)
    assert Kernel(code, "quantize").name == "quantize"
    assert hip_clang.toolchain().clang[0].startswith(str(tmp_path))


@pytest.mark.parametrize(
    ("tool", "argument"), [("clang", "--version"), ("clang", "-x"), ("ld.lld", "-shared")]
)
def test_a_build_that_was_stopped_is_made_again(
    install, hip, edit_kernels, tools, monkeypatch, tmp_path, tool, argument
):
    stopped = tmp_path / "stopped"
    stop_once = f'[ "$1" = {argument} -a ! -e "{stopped}" ] && : > "{stopped}" && kill -TERM $$\n'
    for name, body in tools.items():
        script(tmp_path / "bin" / name, stop_once + body if name == tool else body)
    monkeypatch.setenv("MXFP4_CACHE_DIR", str(tmp_path / "cache"))
    install()
    x = torch.randn(2, 64)
    with pytest.raises(InterruptedError, match="the next call builds it"):
        mxfp4.quantize(x)
    assert_same_bytes(mxfp4.quantize(x), mxfp4.quantize(x, backend="reference"))
    assert len(hip.launches) == 1


def test_a_stopped_build_is_no_verdict_of_the_first_use_check(install, monkeypatch):
    def toolchain():
        raise InterruptedError

    monkeypatch.setattr(hip_clang, "toolchain", toolchain)
    monkeypatch.setattr(build, "function", build.function.__wrapped__)
    install(checks_itself=True)
    for _ in range(2):
        with pytest.raises(InterruptedError):
            mxfp4.quantize(torch.randn(32))


def shared_library(path, source, *options):
    command = ["cc", "-shared", "-fPIC", "-o", path, "-x", "c", "-", "-x", "none", *options]
    subprocess.run(command, input=source, text=True, check=True)
    return str(path)


def test_the_runtime_is_the_one_that_torch_calls(tmp_path):
    """Each case forks, since a library cannot be taken out of the global scope again."""
    runtimes = [
        shared_library(
            tmp_path / f"libamdhip64.so.{number}",
            f"int hipModuleLaunchKernel() {{ return {number}; }} void hipGetErrorString() {{}}",
        )
        for number in (7, 6)
    ]
    calls_hip = "int hipModuleLaunchKernel(); int launch() { return hipModuleLaunchKernel(); }"
    torch_hip = shared_library(tmp_path / "libtorch_hip.so", calls_hip, runtimes[0])
    extension = shared_library(tmp_path / "_C.so", "", "-Wl,--no-as-needed", torch_hip)
    program = f"""
        import ctypes, os, torch
        from mxfp4._runtime.hip_runtime import _hip
        torch._C.__file__ = {extension!r}
        for other_is_first in True, False:
            for scope in os.RTLD_LOCAL, os.RTLD_GLOBAL:
                if os.fork() == 0:
                    if other_is_first:
                        ctypes.CDLL({runtimes[1]!r}, scope)
                    extension = ctypes.CDLL({extension!r})
                    ctypes.CDLL({runtimes[1]!r}, scope)
                    print(extension.launch(), _hip().hipModuleLaunchKernel(), flush=True)
                    os._exit(0)
                os.wait()
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(program)], text=True)
    assert output.splitlines() == ["7 7", "6 6", "7 7", "7 7"]


def test_a_runtime_that_torch_does_not_call_is_not_taken(tmp_path):
    ctypes.CDLL(shared_library(tmp_path / "libamdhip64.so", "void hipModuleLaunchKernel() {}"))
    with pytest.raises(BuildError, match="install a ROCm build of torch"):
        hip_runtime._hip.__wrapped__()
