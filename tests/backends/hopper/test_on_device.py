"""What only the Hopper back end has: its plans, dependent launch, streams and threads."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

import mxfp4
from mxfp4._backends import BACKENDS
from mxfp4._backends.call import Call
from mxfp4._backends.first_use import Subject
from mxfp4._backends.gemm import FP4, Gemm
from mxfp4._backends.hopper.plans import PersistentPlan, SplitKPlan, StreamKPlan
from mxfp4._core.gates import KINDS
from mxfp4._core.layouts import SHUFFLED
from mxfp4._core.rotation import rotate
from tests.backends.hopper.sample_plans import SAMPLE_PLANS, sample
from tests.support import (
    ALL_MODES,
    CONTRACT,
    FLOATS,
    TOLERANCES,
    Target,
    answer,
    assert_right,
    operands_of,
    relative_error,
    spread,
    values_of,
)

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or bool(BACKENDS["hopper"].refusal(torch.device("cuda"))),
    reason="needs an H100 or H200",
)

HOPPER = Target("hopper", "cuda")
# One launch, one launch in clusters, two launches, and persistent CTAs.
SHAPES = [(4, 2880, 512), (16, 2112, 7168), (256, 3072, 1536), (1100, 4096, 1024)]


def run(plan, gemm, x, weight, bias=None):
    out = torch.full((gemm.m, gemm.n), torch.nan, dtype=gemm.epilogue.out_dtype, device="cuda")
    BACKENDS["hopper"].prepare(Call(gemm), plan)(operands_of(x, weight, bias), out)
    return out


def modes_of(name):
    return ["unquantized", "mxfp4"] if name.endswith("-16") else ["mxfp4", "fp8"]


@pytest.mark.parametrize(
    ("name", "mode"), [(n, mode) for n in SAMPLE_PLANS for mode in modes_of(n)]
)
def test_each_kind_of_plan_meets_the_contract_on_ragged_shapes(name, mode):
    """With float32 output, so that nothing hides."""
    plan, gemm = sample(name, activations=mode, bias_dtype=torch.bfloat16, out_dtype=torch.float32)
    m, n, k = gemm.m, gemm.n, gemm.k
    for case, make in CONTRACT.items():
        x, w = make(HOPPER.randn(m, k), HOPPER.randn(n, k))
        weight, bias = mxfp4.pack(HOPPER.quantize(w)), HOPPER.randn(n)
        expected = answer(x, weight, bias, gemm.x.format)
        error = relative_error(run(plan, gemm, x, weight, bias), expected)
        assert error <= (1e-3 if mode == "fp8" else 1e-4), case


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", [name for name in SAMPLE_PLANS if "persistent" in name])
def test_persistent_output_stays_within_ragged_shapes(name, dtype):
    plan, gemm = sample(name, x_dtype=dtype, bias_dtype=dtype, out_dtype=dtype)
    m, n, k = gemm.m, gemm.n, gemm.k
    x, weight = HOPPER.randn(m, k, dtype=dtype), HOPPER.weight(n, k)
    bias, out = HOPPER.randn(n, dtype=dtype), x.new_full((m + 256, n), torch.nan)
    BACKENDS["hopper"].prepare(Call(gemm), plan)(operands_of(x, weight, bias), out[:m])
    assert_right(out[:m], answer(x, weight, bias, gemm.x.format))
    assert out[m:].isnan().all()


@pytest.mark.parametrize(
    ("k_blocks", "cluster"),
    [(1, 1), (2, 1), (4, 1), (5, 1), (6, 1), (7, 1), (4, 2), (8, 2), (8, 4)],
)
@pytest.mark.parametrize("tokens", [144, 160, 176, 192, 208, 224, 256])
def test_large_tiles_with_and_without_a_loop(tokens, k_blocks, cluster):
    _, gemm = sample("persistent-parts")
    plan = PersistentPlan(1, tokens, 128, 24 if cluster == 4 else 4, cluster)
    gemm = replace(gemm, k=128 * k_blocks)
    x, weight = HOPPER.randn(gemm.m, gemm.k), HOPPER.weight(gemm.n, gemm.k)
    assert_right(run(plan, gemm, x, weight), answer(x, weight))


@pytest.mark.parametrize("mode", ["mxfp4", "fp8"])
@pytest.mark.parametrize(
    ("k_blocks", "cluster"), [(1, 1), (2, 1), (3, 1), (8, 1), (9, 1), (3, 2), (5, 3), (17, 4)]
)
def test_small_tiles_look_ahead_no_further_than_k(k_blocks, cluster, mode):
    _, gemm = sample("persistent-parts", activations=mode)
    plan, gemm = PersistentPlan(1, 128, 128, 8 * cluster, cluster), replace(gemm, k=128 * k_blocks)
    x, weight = HOPPER.randn(gemm.m, gemm.k), HOPPER.weight(gemm.n, gemm.k)
    assert_right(run(plan, gemm, x, weight), answer(x, weight, activations=mode), TOLERANCES[mode])


@pytest.mark.parametrize(
    ("k_blocks", "cluster"), [(1, 1), (3, 1), (4, 1), (5, 1), (9, 1), (11, 2), (15, 3)]
)
@pytest.mark.parametrize("tokens", [144, 192, 256])
def test_runs_of_w4a8_end_with_k(tokens, k_blocks, cluster):
    _, gemm = sample("persistent-parts", activations="fp8")
    plan = PersistentPlan(1, tokens, 128, 4 if cluster == 1 else 9 * cluster, cluster)
    gemm = replace(gemm, k=128 * k_blocks)
    x, weight = HOPPER.randn(gemm.m, gemm.k), HOPPER.weight(gemm.n, gemm.k)
    assert_right(run(plan, gemm, x, weight), answer(x, weight, activations="fp8"), 1e-3)


@pytest.mark.parametrize("k_blocks", [2, 7, 9, 19, 24])
def test_runs_of_w4a8_end_with_each_split(k_blocks):
    plan, gemm = sample("staged-large", activations="fp8")
    plan = replace(plan, features=64, cta_splits=2)
    gemm = replace(gemm, k=128 * k_blocks)
    x, weight = HOPPER.randn(gemm.m, gemm.k), HOPPER.weight(gemm.n, gemm.k)
    assert_right(run(plan, gemm, x, weight), answer(x, weight, activations="fp8"), 1e-3)


@pytest.mark.parametrize("tokens", [128, 256])
@pytest.mark.parametrize("k", [16384, 65536])
def test_w4a8_holds_its_bound_where_all_products_share_a_sign(tokens, k):
    """Then the cores' truncation adds up, and the largest products would overflow packed totals."""
    gemm = Gemm.dense(256, 128, k, torch.device("cuda", 0), activations="fp8")
    x, w = HOPPER.randn(gemm.m, k).abs(), HOPPER.randn(gemm.n, k).abs()
    x[0], w[0] = 448, 6
    weight = mxfp4.pack(HOPPER.quantize(w))
    result = run(PersistentPlan(1, tokens, 128, 2), gemm, x, weight)
    assert relative_error(result, answer(x, weight, activations="fp8")) <= 5e-3


@pytest.mark.parametrize("mode", ["mxfp4", "fp8"])
@pytest.mark.parametrize("k", [8224, 14336, 25600, 28672, 53248, 65536])
def test_a_long_token_is_staged_in_several_trips(k, mode):
    """ptxas 13.0 once miscompiled the quantiser for only some numbers of trips."""
    gemm = Gemm.dense(70, 64, k, torch.device("cuda", 0), activations=mode)
    x, weight = spread(HOPPER.randn(gemm.m, k), 2), HOPPER.weight(gemm.n, k)
    x[3] = spread(x[3], 20)
    result = run(PersistentPlan(1, 80, 128, 4, 4), gemm, x, weight)
    assert_right(result, answer(x, weight, activations=mode), TOLERANCES[mode])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, FP4])
@pytest.mark.parametrize("name", ["exact-tiled", "fused-cluster", "staged-cluster", "persistent"])
def test_each_reader_of_activations_takes_each_type_on_ragged_shapes(name, dtype):
    plan, gemm = sample(name, x_dtype=dtype, out_dtype=torch.bfloat16)
    x = spread(HOPPER.randn(gemm.m, gemm.k, dtype=torch.bfloat16 if dtype == FP4 else dtype), 2)
    x, weight = HOPPER.quantize(x) if dtype == FP4 else x, HOPPER.weight(gemm.n, gemm.k)
    assert_right(run(plan, gemm, x, weight), answer(x, weight))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", [name for name in SAMPLE_PLANS if name.endswith("-16")])
def test_16_bit_plans_round_no_weight_on_ragged_shapes(name, dtype):
    """One-hot tokens pick weights out, from rows whose scales spread ever further."""
    plan, gemm = sample(name, x_dtype=dtype, out_dtype=torch.float32)
    columns = torch.randint(gemm.k, (gemm.m,), device="cuda")
    x = torch.eye(gemm.k, dtype=dtype, device="cuda")[columns]
    for exponent in 0, 13, 14, 120:
        weight = mxfp4.pack(HOPPER.quantize(spread(HOPPER.randn(gemm.n, gemm.k), exponent)))
        assert torch.equal(run(plan, gemm, x, weight).double(), values_of(weight).T[columns])


@pytest.mark.parametrize(
    "name",
    [
        "staged-large",
        "persistent",
        "persistent-parts",
        "persistent-split",
        "persistent-split-three",
        "persistent-split-four",
        "persistent-stream",
        "persistent-stream-thin",
    ],
)
@pytest.mark.parametrize("bias_dtype", [None, torch.bfloat16])
def test_a_wide_row_changes_no_other_output_on_ragged_shapes(name, bias_dtype):
    plan, gemm = sample(name, bias_dtype=bias_dtype)
    bias = HOPPER.randn(gemm.n) if bias_dtype else None
    x, w = HOPPER.randn(gemm.m, gemm.k), HOPPER.randn(gemm.n, gemm.k)
    before = run(plan, gemm, x, mxfp4.pack(HOPPER.quantize(w)), bias)
    x[77], w[21] = spread(x[77], 20), spread(w[21], 20)
    weight = mxfp4.pack(HOPPER.quantize(w))
    after = run(plan, gemm, x, weight, bias)
    expected = answer(x, weight, bias)
    for part in (slice(None), 21), 77, slice(None):
        assert_right(after[part], expected[part])
    before[77], before[:, 21] = after[77], after[:, 21]
    assert torch.equal(before, after)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, FP4])
def test_wide_tokens_of_each_type_on_ragged_shapes(dtype):
    """Every third is wide, so both halves of each tile pass again. One is NaN."""
    plan, gemm = sample("persistent", x_dtype=dtype, out_dtype=torch.bfloat16)
    x = HOPPER.randn(gemm.m, gemm.k, dtype=torch.bfloat16 if dtype == FP4 else dtype)
    x[::3], x[1, 40] = spread(x[::3], 10), torch.nan
    x, weight = HOPPER.quantize(x) if dtype == FP4 else x, HOPPER.weight(gemm.n, gemm.k)
    result, others = run(plan, gemm, x, weight), torch.arange(gemm.m) != 1
    assert result[1].isnan().all()
    assert_right(result[others], answer(x, weight)[others])


@pytest.mark.parametrize("token", [3, 64 * 33 + 45])
def test_a_wide_token_is_repaired_in_any_round(token):
    """One CTA takes all 35 tiles, so its ring must stay in step after a further pass."""
    gemm = Gemm.dense(64 * 35, 128, 256, torch.device("cuda", 0), SHUFFLED)
    x, weight = HOPPER.randn(gemm.m, gemm.k), HOPPER.weight(gemm.n, gemm.k)
    x[token, :32] *= 2.0**-30
    assert_right(run(PersistentPlan(1, 64, 128, 1), gemm, x, weight), answer(x, weight))


@pytest.mark.parametrize(
    ("name", "dtype"),
    [(name, dtype) for name in ("exact", "fused", "fused-long", "staged") for dtype in FLOATS]
    + [(name, torch.bfloat16) for name in ("persistent", "fused-16", "staged-16")],
)
def test_the_fused_rotation_is_the_specified_one(name, dtype):
    """Against an identity weight, every rotated value comes out as it is."""
    plan, gemm = sample(name, x_dtype=dtype, out_dtype=torch.float32, rotation="hadamard32")
    gemm = replace(gemm, n=gemm.k)
    identity = mxfp4.pack(HOPPER.quantize(torch.eye(gemm.k)))
    for exponent in 0, 12:
        x = spread(HOPPER.randn(gemm.m, gemm.k, dtype=dtype), exponent)
        expected = answer(rotate(x), identity, activations=gemm.x.format)
        assert torch.equal(run(plan, gemm, x, identity).double(), expected)


@pytest.mark.parametrize(
    ("plan", "m"),
    [
        (SplitKPlan(1, 1, 64, True, 1, 2, 4, 4, 128), 1),
        (SplitKPlan(1, 16, 64, False, 2, 1, 4, 2, 128), 16),
        (SplitKPlan(1, 64, 64, False, 2, 1, 4, 2, 128, per_token_scales=True), 64),
        (PersistentPlan(1, 128, 128, 64, 2), 256),
        (PersistentPlan(2, 128, 128, 64, 2), 256),
        (StreamKPlan(1, 128, 128, 132), 256),
        (StreamKPlan(2, 128, 128, 132), 256),
    ],
)
def test_operands_written_by_the_kernel_just_before(plan, m):
    """Our kernels release their successors early, so a load ahead of its wait reads stale bytes.

    A slow product writes straight into the next one's weights, bias and activations.
    """
    rows, depth, n, k = 8, 2048, 2048, 3072
    mode = "mxfp4" if plan.value_bytes == 1 else "unquantized"
    gemm = Gemm.dense(
        m, n, k, torch.device("cuda", 0), SHUFFLED, activations=mode, bias_dtype=torch.bfloat16
    )
    multiply = BACKENDS["hopper"].prepare(Call(gemm), plan)
    sizes = [n * k // 2, 2 * n, 2 * m * k]
    width = -(-sum(sizes) // (4 * rows))
    slow_weight = mxfp4.pack(HOPPER.quantize(torch.zeros(width, depth, device="cuda")))
    slow_x = torch.zeros(rows, depth, device="cuda")
    buffer = torch.empty(rows, width, device="cuda")
    codes, bias, x = buffer.view(-1).view(torch.uint8)[: sum(sizes)].split(sizes)
    scales = torch.full(SHUFFLED.shapes(n, k)[1], 127, dtype=torch.uint8, device="cuda")
    weight = mxfp4.PackedWeight._wrap(codes.view(n, -1), scales, (n, k), SHUFFLED)
    bias, x = bias.view(torch.bfloat16), x.view(torch.bfloat16).view(m, k)
    # Zero times zero plus a bias copies the bias, whose bits are here pairs of normal bf16 values.
    fills = [HOPPER.randn(2 * width).view(torch.float32) for _ in range(4)]

    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = []
        for fill in fills:
            HOPPER.linear(slow_x, slow_weight, fill, activations="unquantized", out=buffer)
            results.append(x.new_empty(m, n))
            multiply(operands_of(x, weight, bias), results[-1])
    graph.replay()
    for fill, result in zip(fills, results, strict=True):
        buffer.copy_(fill)
        assert_right(result, answer(x, weight, bias, gemm.x.format), tolerance=2e-3)


def test_a_refill_does_not_overtake_the_loads_of_token_scales():
    """With HBM saturated, shared memory loads lag. Unfenced, a third of these calls are wrong."""
    plan = SplitKPlan(1, 16, 128, False, 1, 2, 8, 4, 128)
    gemm = Gemm.dense(16, 28672, 8192, torch.device("cuda", 0))
    x = spread(HOPPER.randn(gemm.m, gemm.k), 2)
    weight = mxfp4.pack(HOPPER.quantize(torch.randn(gemm.n, gemm.k, device="cuda")))
    results = torch.stack([run(plan, gemm, x, weight) for _ in range(100)])
    assert (results == results[0]).all()
    assert_right(results[0], answer(x, weight))


@pytest.mark.parametrize("ctas", [132, 300])
@pytest.mark.parametrize("mode", ALL_MODES)
def test_stream_k_takes_no_sums_that_an_earlier_call_left(mode, ctas):
    """The calls share their scratch memory. With 300 CTAs, some start only as others end."""
    gemm = Gemm.dense(200, 5120, 4096, torch.device("cuda", 0), activations=mode)
    plan = StreamKPlan(2 if mode == "unquantized" else 1, 128, 128, ctas)
    inputs, weight = HOPPER.randn(2, gemm.m, gemm.k), HOPPER.weight(gemm.n, gemm.k)
    multiply = BACKENDS["hopper"].prepare(Call(gemm), plan)
    results, graph = inputs.new_empty(20, 2, gemm.m, gemm.n), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for outs in results:
            for x, out in zip(inputs, outs, strict=True):
                multiply(operands_of(x, weight), out)
    graph.replay()
    assert (results == results[0]).all()
    for x, result in zip(inputs, results[0], strict=True):
        assert_right(result, answer(x, weight, activations=mode), TOLERANCES[mode])


@pytest.mark.parametrize(("m", "k"), [(4, 512), (16, 4096), (256, 1536)])
def test_a_chain_of_layers_reuses_its_buffers(m, k):
    weights = [mxfp4.pack(HOPPER.quantize(HOPPER.randn(k, k) / k**0.5)) for _ in range(4)]
    x = HOPPER.randn(m, k)

    def chain(after_each):
        y = x
        for weight in weights * 5:
            y = HOPPER.linear(y, weight)
            after_each()
        return y

    expected = chain(torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = chain(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(result, expected)


@pytest.mark.parametrize("own_streams", [True, False])
def test_threads_and_streams(own_streams):
    cases = [(HOPPER.randn(m, k), HOPPER.weight(n, k)) for m, n, k in SHAPES * 2]
    torch.cuda.synchronize()

    def work(case):
        with torch.cuda.stream(torch.cuda.Stream() if own_streams else None):
            results = [HOPPER.linear(*case) for _ in range(200)]
            torch.cuda.current_stream().synchronize()
        return results

    with ThreadPoolExecutor(len(cases)) as pool:
        for case, results in zip(cases, list(pool.map(work, cases)), strict=True):
            assert_right(results[0], answer(*case))
            assert (torch.stack(results) == results[0]).all()


@pytest.mark.parametrize(("m", "n", "k"), SHAPES)
def test_runs_on_the_current_stream_without_synchronising(m, n, k):
    x, weight, late = HOPPER.randn(m, k), HOPPER.weight(n, k), HOPPER.randn(m, k)
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        HOPPER.linear(x, weight)
        torch.cuda._sleep(1 << 29)
        x.copy_(late)
        result = HOPPER.linear(x, weight)
        assert not stream.query()
    stream.synchronize()
    assert_right(result, answer(late, weight))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_runs_on_the_tensors_device():
    x, weight = HOPPER.randn(40, 512).to("cuda:1"), HOPPER.weight(64, 512).to("cuda:1")
    assert_right(HOPPER.linear(x, weight), answer(x, weight))
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("kind", ["dense", "experts", "fused"])
@pytest.mark.parametrize("mode", ALL_MODES)
def test_the_first_use_check_finds_no_fault(mode, kind):
    subject = Subject(torch.device("cuda", 0), mode, kind == "experts", kind == "fused")
    assert list(BACKENDS["hopper"].faults(subject)) == []


@pytest.mark.parametrize(
    "details",
    [
        *({"task": task} for task in ("backward", "quantize", "dequantize")),
        {"task": "backward", "has_picks": True},
        *({"has_picks": True, "gate": kind} for kind in KINDS if kind != "swiglu"),
        {"is_fused": True, "gate": "situ"},
    ],
    ids=lambda details: "-".join(map(str, details.values())),
)
def test_the_other_first_use_checks_find_no_fault(details):
    subject = Subject(torch.device("cuda", 0), "unquantized", **details)
    assert list(BACKENDS["hopper"].faults(subject)) == []
