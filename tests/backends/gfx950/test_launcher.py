"""The calls into HIP, and the search for a compiler."""

import threading
from types import SimpleNamespace

import pytest
import torch

import mxfp4
from mxfp4._backends import BACKENDS
from mxfp4._backends.gfx950 import Gpu
from mxfp4._backends.gfx950.launches import quantize_program
from mxfp4._backends.gfx950.plans import FusedPlan
from mxfp4._core.errors import BuildError
from mxfp4._runtime import hip_clang
from mxfp4._runtime.hip_runtime import Function
from tests.backends.gfx950.hip_double import Status
from tests.support import answer, assert_right

TWO_LAUNCHES = FusedPlan(8, 4, 1, 1, 1, splits=2)


@pytest.fixture
def operands():
    return torch.randn(2, 512).bfloat16(), mxfp4.quantize(torch.randn(16, 512), backend="reference")


def test_every_launch_goes_on_the_current_stream(install, hip, operands):
    stream = hip.new_stream(gpu=0)
    install(stream=stream, choose=lambda plans: TWO_LAUNCHES)
    assert_right(mxfp4.linear(*operands), answer(*operands))
    mxfp4.quantize(operands[0])
    assert [launch.stream for launch in hip.launches] == [stream] * 4


def test_another_gpu_than_the_current_one_from_another_thread(install, hip, operands):
    install().gpu = lambda device: Gpu(1, "the second", "gfx950", 256)
    seen = []

    def work():
        seen.extend([mxfp4.linear(*operands), hip.thread.gpu])

    work()
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
    assert_right(seen[0], answer(*operands))
    assert torch.equal(seen[2], seen[0])
    assert seen[1::2] == [0, 0]
    assert {launch.gpu for launch in hip.launches} == {1}


def test_a_failed_launch_raises_and_leaves_no_error_for_torch(install, hip, operands):
    install()
    hip.failures["hipModuleLaunchKernel"] = Status.INVALID_VALUE
    with pytest.raises(RuntimeError, match=r"launch quantize: invalid_value \(error 1\)"):
        mxfp4.linear(*operands)
    assert hip.thread.last_error == Status.SUCCESS


def test_what_cannot_be_loaded_is_a_build_error(hip):
    code = quantize_program(torch.bfloat16, 1, 32, "even").kernels[0].build()
    for arguments, message in (
        ((b"no code object", "quantize", 1), "load quantize: invalid_image"),
        ((code, "other", 1), "load other: not_found"),
        ((code, "quantize", 5), "select device 5: invalid_device"),
    ):
        with pytest.raises(BuildError, match=message):
            Function(*arguments)
        assert hip.thread.gpu == 0


@pytest.mark.parametrize(
    ("hip_version", "architecture", "refusal"),
    [
        ("7.1", "gfx950:sramecc+:xnack-", None),
        ("7.1", "gfx942:sramecc+:xnack-", "not gfx942"),
        (None, "NVIDIA H100", "a ROCm build of torch"),
    ],
)
def test_which_devices_it_takes(monkeypatch, hip_version, architecture, refusal):
    found = SimpleNamespace(name="a GPU", gcnArchName=architecture, multi_processor_count=256)
    monkeypatch.setattr(torch.version, "hip", hip_version)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: found)
    reason = BACKENDS["gfx950"].refusal(torch.device("cuda", 0))
    assert reason.endswith(refusal) if refusal else reason is None


def test_a_chosen_compiler_must_be_recent(monkeypatch, tmp_path):
    old = tmp_path / "clang"
    old.write_text("#!/bin/sh\necho clang version 19.1.7\n")
    old.chmod(0o755)
    for chosen in old, tmp_path / "missing":
        monkeypatch.setenv("MXFP4_CLANG", str(chosen))
        with pytest.raises(BuildError, match="not clang 20 or later"):
            hip_clang.toolchain.__wrapped__()


def test_a_compile_error_shows_the_compilers_words():
    with pytest.raises(BuildError, match="unknown type name 'nonsense'"):
        hip_clang.compile_hip({"a.hip": "nonsense x;"}, "a.hip", ["--offload-arch=gfx950"])
