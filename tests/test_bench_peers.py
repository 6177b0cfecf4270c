"""The code that drives the NVIDIA peers. All but the last test run with no GPU."""

import json
import os
import threading
from types import SimpleNamespace

import pytest
import torch

import mxfp4
from mxfp4._tools.bench import clocks, cublas_fp8, humming_peer
from mxfp4._tools.bench.entries import Inputs, Setting
from mxfp4._tools.cli import main


@pytest.fixture
def quantizer():
    pytest.importorskip("triton")
    from mxfp4._tools.bench import fp8_quantizer

    return fp8_quantizer


def test_the_fp8_quantizer_reads_its_token_once_after_waiting_for_it(quantizer):
    import triton
    from triton.backends.compiler import GPUTarget

    types = {"x": "*bf16", "out": "*fp8e4nv", "scales": "*fp32", "k": "i32"}
    aligned = {(index,): [["tt.divisibility", 16]] for index in range(len(types))}
    source = triton.compiler.ASTSource(
        quantizer.quantize_token, types | {"PADDED_K": "constexpr"}, {"PADDED_K": 4096}, aligned
    )
    options = {"num_warps": 8, "launch_pdl": True}
    ptx = triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["ptx"]
    before, _, after = ptx.partition("griddepcontrol.wait")
    assert "ld.global" not in before
    # 256 threads each take 16 values, in two loads of 16 bytes.
    assert after.count("ld.global") == after.count("ld.global.v4.b32") == 2
    assert "cvt.rn.satfinite.e4m3x2.f32" in after


def test_cublas_fp8_gets_exactly_the_weight_that_we_do(quantizer, monkeypatch):
    weight = mxfp4.quantize(torch.randn(32, 256) * torch.logspace(-6, 6, 32)[:, None])
    monkeypatch.setattr(quantizer, "quantize", lambda x: (x, None))
    monkeypatch.setattr(torch, "_scaled_mm", lambda x, w, x_scales, scales, **_: (w, scales))
    (product,) = cublas_fp8.prepare(Inputs(weight, Setting())).products
    columns, scales = product(None)
    assert (columns.dtype, columns.stride()) == (torch.float8_e4m3fn, (1, 256))
    assert torch.equal(columns.float() * scales, weight.dequantize(torch.float32).T)


def test_hummings_kernels_are_compiled_at_the_same_time_and_once_each(monkeypatch):
    compiled, all_at_once = [], threading.Barrier(4, timeout=30)

    def layer(x_type, weight):
        if weight.shape[0] == 48:
            raise ValueError("no such N")
        return SimpleNamespace(humming_config=weight.shape[0])

    def compile_kernel(*kernel):
        compiled.append(kernel)
        all_at_once.wait()
        if kernel == (16, "large"):
            raise RuntimeError("no such tile")

    monkeypatch.setattr(os, "cpu_count", lambda: 4)
    monkeypatch.setattr(humming_peer, "new_layer", layer)
    monkeypatch.setattr(humming_peer, "_tuning", lambda layer, m: "large" if m > 8 else "small")
    monkeypatch.setattr(humming_peer, "_compile_quantizer", lambda n, x: compile_kernel(x.shape))
    monkeypatch.setattr(humming_peer, "_compile_gemm", lambda n, tile, _: compile_kernel(n, tile))
    shapes = [(1, 16, 64), (2, 16, 64), (9, 16, 64), (1, 48, 64), (1, 32, 64)]
    failures = humming_peer.build(humming_peer.FP8, shapes, torch.device("cpu"))
    assert {shape: str(error) for shape, error in failures.items()} == {
        (9, 16, 64): "no such tile",
        (1, 48, 64): "no such N",
    }
    assert len(compiled) == 4


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_every_installed_peer_is_right_on_the_gpu(capsys, monkeypatch):
    monkeypatch.setattr(clocks, "_MOST_COPIES", 2)
    assert main(["bench", "--shapes", "1x512x2880", "37x512x2880", "--json"]) == 0
    figures = json.loads(capsys.readouterr().out)
    assert tuple(figures["geometric_mean"]) == clocks.GPU_CLOCKS
    assert not [note for note in figures["notes"] if "in noise" not in note]


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize(("tokens", "tile"), [(3, 16), (600, None)])
def test_the_glue_for_experts_waits_before_it_reads(quantizer, monkeypatch, tokens, tile, is_fp8):
    import triton
    from triton.backends.compiler import GPUTarget

    from mxfp4._tools.bench import moe_glue

    compiled = []

    def compile_only(kernel, *given, grid, warmup, num_warps=4, launch_pdl, **named):
        values = dict(zip(kernel.arg_names, given, strict=False)) | named
        constants = {n: v for n, v in values.items() if n.isupper() or v is None}
        mangle = triton.runtime.jit.mangle_type
        types = {n: "constexpr" if n in constants else mangle(values[n]) for n in kernel.arg_names}
        types |= dict.fromkeys({"picks", "tile"} & set(types), "i32")
        source = triton.compiler.ASTSource(kernel, types, constants)
        options = {"num_warps": num_warps, "launch_pdl": launch_pdl}
        compiled.append(triton.compile(source, GPUTarget("cuda", 90, 32), options).asm["ptx"])

    monkeypatch.setattr(triton.JITFunction, "run", compile_only)
    x, ids = torch.zeros(tokens, 96).bfloat16(), torch.zeros(tokens, 2).long()
    tables = moe_glue.sort(ids, 5, tile)
    row_of_pick = None if tile else tables.mapping
    moe_glue.spread(x, row_of_pick, is_fp8)
    moe_glue.gate(x, mxfp4.SwiGLU(limit=7 if tile else None), is_fp8)
    moe_glue.sum_picks(x, ids.float(), row_of_pick)
    assert len(compiled) == (5 if not tile else 3 + is_fp8)
    for before, _, after in (ptx.partition("griddepcontrol.wait") for ptx in compiled):
        assert "ld.global" not in before
        assert "ld.global" in after
