import errno
import logging
import multiprocessing
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import pytest

from mxfp4._core.errors import BuildError, RejectedBuildError
from mxfp4._runtime import cache, nvrtc
from mxfp4._runtime.sources import read_kernels, write_sources

CODE = b"machine code" * 10_000


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MXFP4_CACHE_DIR", str(tmp_path / "kernel cache é"))


@pytest.fixture
def build():
    return Mock(return_value=CODE)


def files():
    return [
        path for path in cache.directory().rglob("*") if path.is_file() and path.suffix != ".lock"
    ]


def test_builds_once_for_each_input(build):
    for inputs in ["a", "b"], ["a", "b"], ["ab"]:
        assert cache.get_or_build(inputs, build) == CODE
    assert build.call_count == 2


@pytest.mark.parametrize(
    "damage", [lambda b: b"", lambda b: b[:-1], lambda b: b[:99] + b"?" + b[100:], lambda b: b * 2]
)
def test_a_corrupt_file_costs_one_build(build, damage):
    cache.get_or_build(["a"], build)
    (path,) = files()
    path.write_bytes(damage(path.read_bytes()))
    assert [cache.get_or_build(["a"], build) for _ in range(2)] == [CODE] * 2
    assert build.call_count == 2


def test_another_kernels_file_is_not_trusted(build):
    cache.get_or_build(["a"], build)
    (first,) = files()
    cache.get_or_build(["b"], lambda: b"other code")
    (second,) = set(files()) - {first}
    second.replace(first)
    assert cache.get_or_build(["a"], build) == CODE


def test_a_cache_that_cannot_be_made(build):
    cache.directory().write_text("a file is in the way")
    assert cache.get_or_build(["a"], build) == CODE


@pytest.mark.parametrize("step", ["write_bytes", "replace"])
def test_a_failed_write_leaves_nothing(build, monkeypatch, step):
    monkeypatch.setattr(Path, step, Mock(side_effect=OSError(errno.EROFS, "read-only")))
    assert cache.get_or_build(["a"], build) == CODE
    assert not files()


def test_concurrent_writers(build):
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda i: cache.get_or_build([str(i // 8)], build), range(400)))
    assert results == [CODE] * 400
    assert len(files()) == build.call_count == 50


def test_ranks_that_share_a_cache_build_each_kernel_once(tmp_path):
    context = multiprocessing.get_context("fork")
    builds, start = tmp_path / "builds", context.Barrier(8)

    def rank():
        def build(key):
            with builds.open("a") as log:
                log.write(key)
            time.sleep(0.05)  # so that the others arrive meanwhile
            return key.encode()

        start.wait()
        for key in "abc":
            assert cache.get_or_build([key], partial(build, key)) == key.encode()

    ranks = [context.Process(target=rank) for _ in range(8)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join()
    assert [process.exitcode for process in ranks] == [0] * 8
    assert builds.read_text() == "abc"


def test_a_rejected_build_is_remembered():
    build = Mock(side_effect=RejectedBuildError("wgmma was serialised"))
    for _ in range(2):
        with pytest.raises(RejectedBuildError, match="wgmma was serialised"):
            cache.get_or_build(["a"], build)
    assert build.call_count == 1


def test_any_other_failure_is_tried_again():
    build = Mock(side_effect=[BuildError("out of memory"), CODE])
    with pytest.raises(BuildError):
        cache.get_or_build(["a"], build)
    assert cache.get_or_build(["a"], build) == CODE


def test_builds_are_logged_and_hits_are_not(build, caplog):
    with caplog.at_level(logging.INFO, "mxfp4.build"):
        for _ in range(2):
            cache.get_or_build(["a"], build, "gemm.cu")
    assert [record.message[:13] for record in caplog.records] == ["built gemm.cu"]


def test_a_changed_header_is_compiled_again():
    def cubin(value):
        main = '#include "v.cuh"\nextern "C" __global__ void f(int* p) { *p = kValue; }'
        sources = {"f.cu": main, "v.cuh": f"constexpr int kValue = {value};"}
        return nvrtc.compile_cached(sources, "f.cu", ["--gpu-architecture=sm_90a"])

    assert cubin(1) == cubin(1) != cubin(2)


def test_a_compile_error_carries_the_log():
    with pytest.raises(BuildError, match=r"(?s)could not compile f\.cu.*nonsense"):
        nvrtc.compile_cached({"f.cu": "nonsense x;"}, "f.cu", [])


@pytest.mark.parametrize(
    "bindings",
    [
        None,
        Mock(nvrtcVersion=Mock(side_effect=RuntimeError("libnvrtc.so was not found"))),
        Mock(nvrtcVersion=lambda: (0, 12, 3)),
    ],
    ids=["no bindings", "no library", "too old"],
)
def test_missing_nvrtc_says_what_to_install(monkeypatch, bindings):
    monkeypatch.setitem(sys.modules, "cuda.bindings", bindings and Mock(nvrtc=bindings))
    with pytest.raises(BuildError, match="pip install cuda-bindings nvidia-cuda-nvrtc"):
        nvrtc._library.__wrapped__()


def test_sources_are_read_from_every_folder_in_a_stable_order(tmp_path, monkeypatch):
    files = {"a/b/deep.cuh": "1", "a/near.cuh": "2", "main.cu": "3"}
    write_sources(dict(reversed(files.items())) | {"a/notes.txt": ""}, tmp_path / "held/kernels")
    (tmp_path / "held/__init__.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert list(read_kernels("held", ".cu", ".cuh").items()) == list(files.items())
