"""Kernels' arguments are packed as their sources declare them."""

import ctypes

import pytest
import torch

from mxfp4._core.errors import BuildError
from mxfp4._runtime import cxx, launcher, nvrtc, structs
from mxfp4._runtime.program import Kernel, Launch, Program

SOURCE = """
using u32 = unsigned;
using i64 = long long;
enum class Mode { kFirst, kSecond };

struct Rows {
  const u32* values;
  u32 count;

  u32 last() const { return values[count - 1]; }
};

struct SumOperands {
  u32 before, after;
  Mode mode;
  Rows rows;
  Rows unused;
  double weight;
  double* out;
};

extern "C" [[gnu::visibility("default")]] void sum(const SumOperands* o) {
  const double digits = o->before + 10 * o->after + 100 * int(o->mode) + 1000 * o->rows.last();
  *o->out = digits * o->weight + o->unused.count;
}
"""
MEMBERS = {
    "weight": -0.5,
    "out": "out",
    "before": 1,
    "after": "after",
    "mode": "kSecond",
    "rows": {"values": "x", "count": 3},
    "unused": None,
}


def build(source):
    return cxx.compile_cached(structs.with_assertions({"a.cpp": source}, "a.cpp"), "a.cpp", [])


class Sum(Kernel):
    suffix, build = "so", staticmethod(lambda: build(SOURCE))

    def packing(self, arguments):
        return structs.packing({"a.cpp": SOURCE}, "sum", arguments)


def test_members_arrive_by_name_whatever_the_order_and_padding():
    function, out = cxx.load(build(SOURCE)).sum, ctypes.c_double()
    program = Program((Launch(Sum("sum", ()), MEMBERS),), {})
    entry = launcher.Entry(("x", "after", "out"))

    def load(launches, gpu):
        return lambda packed, queue: function(packed)

    run, x = (
        launcher.bind(program, entry, load, torch.device("cpu"), 0, int),
        torch.arange(5, 9).int(),
    )
    run(x.data_ptr(), 2, ctypes.addressof(out))
    assert out.value == -7121 / 2


@pytest.mark.parametrize("change", [{"rows": {"values": "x"}}, {"colour": 1}], ids=str)
def test_a_missing_or_unknown_member_is_refused(change):
    with pytest.raises(TypeError, match="has the members"):
        Sum("sum", ()).packing(MEMBERS | change)


MISREAD = {
    "an array": ("  Mode mode;", "  u32 extra[2];\n  Mode mode;"),
    "an alignment": ("  u32 count;", "  u32 count;\n  alignas(16) u32 extra;"),
    "a wider alias": ("using u32 = unsigned;", "using u32 = unsigned long long;"),
    "a numbered enum": ("kFirst, kSecond", "kFirst = kZero, kSecond"),
}


@pytest.mark.parametrize("case", MISREAD)
def test_a_declaration_that_is_misread_fails_the_build(case):
    source = "constexpr int kZero = 4;" + SOURCE.replace(*MISREAD[case])
    with pytest.raises(BuildError, match=r"static.assert"):
        build(source)


def test_nvrtc_checks_it_too():
    pytest.importorskip("cuda.bindings")
    kernel = "struct Operands {\n  int a;\n%s  int b;\n};\n__global__ void f(const Operands o) {}\n"
    good, bad = (
        structs.with_assertions({"f.cu": kernel % s}, "f.cu") for s in ("", "  int c[1];\n")
    )
    assert nvrtc.compile_cubin(good, "f.cu", ["--std=c++17", "-arch=sm_90"])
    with pytest.raises(BuildError, match="static assertion"):
        nvrtc.compile_cubin(bad, "f.cu", ["--std=c++17", "-arch=sm_90"])
