"""Programs as aiter's users write them, on each device here."""

import importlib
import os
import subprocess
import sys

import pytest
import torch

import mxfp4
from mxfp4 import leaderboard
from tests.support import E2M1, answer, assert_right, spread, values_of


@pytest.fixture(params=["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def aiter():
    before = {name: module for name, module in sys.modules.items() if name.startswith("aiter")}
    assert mxfp4.compat.aiter.install(force=True)
    yield __import__("aiter")
    for name in [name for name in sys.modules if name.startswith("aiter")]:
        del sys.modules[name]
    sys.modules.update(before)


def operands(device, m=5, n=48, k=192):
    """x, w, and the four tensors that gemm_a4w4 takes for them."""
    import aiter
    from aiter.ops.shuffle import shuffle_weight

    x, w = (spread(torch.randn(rows, k), 2).to(device, aiter.dtypes.bf16) for rows in (m, n))
    quantize = aiter.get_triton_quant(aiter.QuantType.per_1x32)
    (a, a_scale), (b, b_scale) = quantize(x, shuffle=True), quantize(w, shuffle=True)
    return x, mxfp4.quantize(w), (a, shuffle_weight(b, layout=(16, 16)), a_scale, b_scale)


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 16, 64), (64, 96, 2880), (300, 272, 512)])
def test_quantise_shuffle_and_multiply(aiter, device, m, n, k, dtype):
    x, w, tensors = operands(device, m, n, k)
    result = aiter.gemm_a4w4(*tensors, dtype=getattr(aiter.dtypes, dtype), bpreshuffle=True)
    assert result.dtype == getattr(aiter.dtypes, dtype)
    assert_right(result, answer(x, w))


def test_the_tasks_tensors_reinterpreted_with_view(aiter, device):
    from aiter import dtypes
    from aiter.ops.shuffle import shuffle_weight
    from aiter.ops.triton.quant import dynamic_mxfp4_quant
    from aiter.utility.fp4_utils import e8m0_shuffle

    data = a, b, *weights = leaderboard.generate_input(7, 80, 320, seed=1, device=device)
    codes, scales = dynamic_mxfp4_quant(b)
    assert codes.dtype == scales.dtype == torch.uint8
    b_q = codes.view(dtypes.fp4x2)
    ours = b_q, shuffle_weight(b_q), e8m0_shuffle(scales).view(dtypes.fp8_e8m0)
    for actual, expected in zip(ours, weights, strict=True):
        assert actual.dtype == expected.dtype
        assert torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))

    codes, scales = dynamic_mxfp4_quant(a)
    scales = e8m0_shuffle(scales.view(dtypes.fp8_e8m0))
    assert (scales.dtype, scales.shape) == (dtypes.fp8_e8m0, (256, 16))
    tensors = codes.view(dtypes.fp4x2), ours[1], scales, ours[2]
    for given in tensors, [tensor.view(torch.uint8) for tensor in tensors]:
        assert_right(aiter.gemm_a4w4(*given), answer(a, mxfp4.quantize(b)))
    torch.testing.assert_close(aiter.gemm_a4w4(*tensors), leaderboard.custom_kernel(data))


@pytest.mark.parametrize("rows", [5, 32])
def test_the_asm_form(device, rows):
    from aiter.ops.gemm_op_a4w4 import gemm_a4w4_asm

    x, w, tensors = operands(device)
    out = torch.full((rows, 48), 7.0, dtype=torch.bfloat16, device=device)
    name = "_ZN5aiter41f4gemm_bf16_per1x32Fp4_BpreShuffle_32x128E"
    assert gemm_a4w4_asm(*tensors, out, name, None, 1.0, 0.0, True, log2_k_split=2) is out
    assert_right(out[:5], answer(x, w))
    assert (out[5:] == 7).all()


@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 1.0), (1.0, -0.3), (0.7, 2.0), (None, 1.0)])
@pytest.mark.parametrize("shape", [(48,), (1, 48), (5, 48)])
def test_alpha_beta_and_bias(aiter, device, alpha, beta, shape):
    x, w, tensors = operands(device)
    bias = 50 * torch.randn(shape, device=device)
    result = aiter.gemm_a4w4(*tensors, bias, alpha=alpha, beta=beta)
    assert_right(result, (alpha or 1) * answer(x, w) + beta * bias.double())


def test_unshuffled_weights_leading_dimensions_and_poisoned_padding(aiter, device):
    from aiter.utility.fp4_utils import e8m0_shuffle

    x, w = (mxfp4.quantize(torch.randn(rows, 96, device=device)) for rows in (6, 21))
    a_scale, b_scale = (
        e8m0_shuffle(q.scales).where(e8m0_shuffle(torch.ones_like(q.scales)) == 1, 255)
        for q in (x, w)
    )
    result = aiter.gemm_a4w4(x.codes.view(2, 3, -1), w.codes, a_scale, b_scale, bpreshuffle=False)
    assert_right(result, answer(x, w).view(2, 3, 21))


def same_bytes(actual, expected):
    return torch.equal(actual.view(torch.uint8), expected.view(torch.uint8))


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("rule", ["even", "rceil"])
def test_the_typed_quantisers_each_keep_their_rule(aiter, device, rule, shuffle):
    from aiter.utility.fp4_utils import dynamic_mxfp4_quant, e8m0_shuffle

    quantize = aiter.per_1x32_f4_quant_hip if rule == "rceil" else dynamic_mxfp4_quant
    x = torch.randn(37, 96).clamp(-5, 5).to(device, torch.bfloat16)
    x[0, ::32] = torch.tensor([6.0, 6.5, 7.0])
    expected = mxfp4.quantize(x, rule, backend="reference")
    assert expected.scales[0].tolist() == [127, 128 if rule == "rceil" else 127, 128]
    codes, scales = quantize(x.requires_grad_(), shuffle=shuffle)
    assert (codes.dtype, scales.dtype) == (aiter.dtypes.fp4x2, aiter.dtypes.fp8_e8m0)
    assert same_bytes(codes, expected.codes)
    assert same_bytes(scales, e8m0_shuffle(expected.scales) if shuffle else expected.scales)


def test_shuffle_scale(aiter, device):
    from aiter.ops.shuffle import shuffle_scale

    scales = torch.randint(1, 255, (70, 11), dtype=torch.uint8, device=device)
    shuffled = shuffle_scale(scales.view(aiter.dtypes.fp8_e8m0), experts_cnt=2, gate_up=True)
    assert (shuffled.dtype, shuffled.shape) == (aiter.dtypes.fp8_e8m0, (256, 16))
    row, block = torch.meshgrid(torch.arange(70), torch.arange(11), indexing="ij")
    in_tile = block % 4 * 64 + row % 16 * 4 + block % 8 // 4 * 2 + row % 32 // 16
    offset = (row // 32 * 2 + block // 8) * 256 + in_tile
    assert torch.equal(shuffled.view(torch.uint8).flatten()[offset], scales)
    floats = torch.ones(3)
    assert shuffle_scale(floats) is floats
    assert shuffle_scale(None) is None


@pytest.mark.parametrize("m", [0, 1, 40])
@pytest.mark.parametrize("path", ["gemm_afp4wfp4", "gemm.basic.gemm_afp4wfp4"])
def test_the_triton_product_as_servers_call_it(device, path, m):
    from aiter.ops.triton.quant import dynamic_mxfp4_quant

    gemm = importlib.import_module(f"aiter.ops.triton.{path}").gemm_afp4wfp4
    x, w = torch.randn(m, 96, device=device), mxfp4.quantize(torch.randn(21, 96, device=device))
    x_q, x_s = dynamic_mxfp4_quant(x)
    tensors = x_q, w.codes, x_s, w.scales.T.contiguous().T  # vLLM stores the scales transposed
    y = torch.empty(m, 21, dtype=torch.float16, device=device)
    assert gemm(*tensors, torch.bfloat16, y) is y
    results = y, gemm(*tensors, config={"NUM_KSPLIT": 2}), gemm(*tensors, None)
    assert [result.dtype for result in results] == [torch.float16, torch.bfloat16, torch.float32]
    for result in results:
        assert_right(result, answer(x, w))


@pytest.mark.parametrize("m", [1, 31, 32, 45])
@pytest.mark.parametrize(("n", "k"), [(64, 512), (48, 320)])
def test_the_preshuffled_triton_product_as_vllm_calls_it(aiter, device, m, n, k):
    from aiter.ops.triton.gemm_afp4wfp4 import gemm_afp4wfp4_preshuffled_weight_scales as gemm

    x, w, (_, codes, _, scales) = operands(device, m, n, k)
    x_q, x_s = aiter.per_1x32_f4_quant_hip(x, shuffle=m >= 32)

    def folded(tensor, rows):
        return tensor.view(torch.uint8).view(len(tensor) // rows, -1)

    result = gemm(x_q, folded(codes, 16), folded(x_s, 32 if m >= 32 else 1), folded(scales, 32))
    assert_right(result, answer(x, w, rule="rceil"))


def test_the_triton_products_name_mismatched_tensors():
    from aiter.ops.triton.gemm_afp4wfp4 import gemm_afp4wfp4, gemm_afp4wfp4_preshuffle

    x, w, (a, b, a_scale, b_scale) = operands("cpu")
    plain, strips = mxfp4.quantize(x).scales, b.view(torch.uint8).view(3, -1)
    for function, tensors, message in (
        (gemm_afp4wfp4, (a, b, plain, w.scales), "comes from shuffle_weight"),
        (gemm_afp4wfp4, (a, w.codes.T, plain, w.scales), r"\(5, 96\) and \(96, 48\)"),
        (gemm_afp4wfp4, (a, w.codes, a_scale, w.scales), r"x_scales must be \[5, 6\]"),
        (gemm_afp4wfp4, (a, w.codes, plain, w.scales.T), r"w_scales must be \[48, 6\]"),
        (gemm_afp4wfp4, (a, w.codes, plain, w.scales, None, x), r"y must be \[5, 48\]"),
        (gemm_afp4wfp4_preshuffle, (a, b, plain, b_scale), r"w_preshuf must be \[N/16, 1536\]"),
        (gemm_afp4wfp4_preshuffle, (a, strips, plain, b_scale), r"w_scales .*2 or more, 256"),
    ):
        with pytest.raises(ValueError, match=message):
            function(*tensors)


def test_no_tokens(aiter, device):
    assert aiter.gemm_a4w4(*operands(device, m=0)[2]).shape == (0, 48)


@pytest.mark.parametrize("k", [4, 36, 64, 100])
def test_any_k_divisible_by_4_and_decoding(device, k):
    from aiter.ops.triton.quant import dynamic_mxfp4_quant
    from aiter.utility import fp4_utils

    x = torch.nn.Parameter(spread(torch.randn(3, 128), 9).to(device))
    codes, scales = dynamic_mxfp4_quant(x[:, :k])
    assert (codes.shape, scales.shape) == ((3, k // 2), (3, -(-k // 32)))
    assert codes.is_contiguous()
    factors = fp4_utils.e8m0_to_f32(scales).repeat_interleave(32, 1)[:, :k]
    padded = x.detach() * (torch.arange(128, device=device) < k)
    expected = values_of(mxfp4.quantize(padded, backend="reference"))[:, :k]
    assert torch.equal((fp4_utils.mxfp4_to_f32(codes) * factors).double(), expected)


def test_every_byte_decodes(aiter):
    from aiter.utility.fp4_utils import e8m0_to_f32, mxfp4_to_f32

    every = torch.arange(256).to(torch.uint8)
    pairs = [[E2M1[byte % 16], E2M1[byte // 16]] for byte in range(256)]
    assert repr(mxfp4_to_f32(every.view(aiter.dtypes.fp4x2)).view(-1, 2).tolist()) == repr(
        torch.tensor(pairs).tolist()
    )
    scales = e8m0_to_f32(every.view(aiter.dtypes.fp8_e8m0))
    assert scales[:255].tolist() == [2.0 ** (byte - 127) for byte in range(255)]
    assert scales[255].isnan()


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int16])
@pytest.mark.parametrize("layout", [(16, 16), (32, 16), (16, 32)])
def test_shuffle_weight_on_experts_and_other_layouts(dtype, layout):
    from aiter.ops.shuffle import shuffle_weight

    x = torch.randint(0, 250, (2, 128, 64), dtype=dtype).mT
    strip, run = layout[0], 16 // dtype.itemsize
    row, column = torch.meshgrid(torch.arange(64), torch.arange(128), indexing="ij")
    offset = row // strip * strip * 128 + (column // run * strip + row % strip) * run + column % run
    assert torch.equal(shuffle_weight(x, layout).flatten(1)[:, offset], x)


def test_what_cannot_be_honoured_is_refused_by_name(aiter):
    from aiter.ops.shuffle import shuffle_scale, shuffle_weight
    from aiter.ops.triton.gemm_afp4wfp4 import gemm_afp4wfp4, gemm_afp4wfp4_preshuffle
    from aiter.ops.triton.quant import dynamic_mxfp4_quant
    from aiter.utility import fp4_utils

    x, w, tensors = operands("cpu")
    plain = w.codes, w.codes, w.scales, w.scales
    quantize = aiter.get_triton_quant(aiter.QuantType.per_1x32)
    one = torch.ones(1)
    for function, arguments, refused in (
        (aiter.gemm_a4w4, tensors, {"apreshuffle": True, "dtype": aiter.dtypes.fp4x2}),
        (aiter.gemm_a4w4, tensors, {"global_A_scale": one, "global_B_scale": one, "colour": 1}),
        (aiter.gemm_a4w4, tensors, {"bias": torch.ones(48), "bpreshuffle": False}),
        (shuffle_weight, tensors[1:2], {"use_int4": True, "is_guinterleave": True}),
        (shuffle_weight, tensors[1:2], {"gate_up": True, "pad_k_to": 128, "layout": (32, 16)}),
        (quantize, [x], {"scale": one, "quant_dtype": torch.int8}),
        (dynamic_mxfp4_quant, [x], {"scaling_mode": "floor"}),
        (fp4_utils.dynamic_mxfp4_quant, [x], {"scaling_mode": "floor"}),
        (aiter.per_1x32_f4_quant_hip, [x], {"scale": one, "quant_dtype": torch.int8}),
        (aiter.per_1x32_f4_quant_hip, [x], {"num_rows": one, "num_rows_factor": 2}),
        (shuffle_scale, [w.scales, 1], {"is_guinterleave": True}),
        (gemm_afp4wfp4, plain, {"skip_reduce": True, "dtype": torch.int8}),
        (gemm_afp4wfp4_preshuffle, tensors, {"skip_reduce": True}),
    ):
        for name, value in refused.items():
            with pytest.raises((NotImplementedError, ValueError, TypeError), match=name):
                function(*arguments, **{name: value})
    with pytest.raises(NotImplementedError, match="per_Token"):
        aiter.get_triton_quant(aiter.QuantType.per_Token)


def test_mismatched_tensors_are_named(aiter):
    x, w, (a, b, a_scale, b_scale) = operands("cpu")
    for tensors, message in (
        ((x, b, a_scale, b_scale), "A must be torch.uint8"),
        ((a[:, :32], b, a_scale, b_scale), r"\(5, 32\) and \(48, 96\)"),
        ((a, b, mxfp4.quantize(x).scales, b_scale), "A_scale must be.*e8m0_shuffle"),
        ((a, b, a_scale, w.scales), "B_scale must be.*e8m0_shuffle"),
        ((a, b[:40], a_scale, b_scale), "40 rows"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            aiter.gemm_a4w4(*tensors)
    with pytest.raises(ValueError, match=r"out must be \[5 or more, 48\]"):
        aiter.gemm_a4w4_asm(a, b, a_scale, b_scale, torch.empty(4, 48))


def test_a_real_aiter_is_left_alone_unless_forced(tmp_path):
    (tmp_path / "aiter").mkdir()
    (tmp_path / "aiter" / "__init__.py").write_text("real = True")
    (tmp_path / "aiter" / "ops.py").write_text("real = True")
    program = """
from mxfp4.compat.aiter import install
assert not install()
import aiter.ops
assert aiter.ops.real and not install()
assert install(force=True) and install()
import aiter.ops.shuffle
assert aiter.gemm_a4w4 and not hasattr(aiter.ops, "real")
"""
    search_path = os.pathsep.join([str(tmp_path), *sys.path])
    subprocess.run(
        [sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": search_path}, check=True
    )
