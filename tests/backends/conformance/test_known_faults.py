"""Faults that other MXFP4 libraries have shipped. test_quantize.py has the quantiser's."""

import copy
import io
import pickle

import pytest
import torch

import mxfp4
from mxfp4._core.layouts import SHUFFLED, shuffle_scales
from tests.support import ALL_MODES, MODES, TOLERANCES, answer, assert_right, assert_same_bytes


@pytest.mark.parametrize("activations", MODES)
@pytest.mark.parametrize(("m", "n", "k"), [(64, 96, 2880), (32, 8192, 8192)])
def test_scale_stride_and_split_k(target, m, n, k, activations):
    x, weight = target.randn(m, k), target.weight(n, k)
    assert_right(
        target.linear(x, weight, activations=activations), answer(x, weight, None, activations)
    )


@pytest.mark.parametrize("activations", MODES)
def test_only_the_last_columns_are_non_zero(target, activations):
    x, w = target.randn(8, 192), target.randn(48, 192)
    x[:, :128] = w[:, :128] = 0
    weight = mxfp4.pack(target.quantize(w))
    expected = answer(x, weight, activations=activations)
    assert expected.any()
    assert_right(target.linear(x, weight, activations=activations), expected)


@pytest.mark.parametrize("activations", ALL_MODES)
@pytest.mark.parametrize(("m", "n", "k"), [(5, 21, 96), (140, 48, 1184)])
def test_scales_surrounded_by_nan(target, m, n, k, activations):
    def surrounded(q):
        buffer = q.scales.new_full((len(q.scales) + 2, 64), 255)
        view = buffer[1:-1, 8 : 8 + k // 32].copy_(q.scales)
        return mxfp4.MXFP4Tensor(q.codes, view)

    x, q = target.randn(m, k), target.quantize(target.randn(n, k))
    codes, scales = SHUFFLED.pack(q.codes, q.scales)
    scales[shuffle_scales(torch.ones_like(q.scales)) == 0] = 255
    for weight in surrounded(q), mxfp4.PackedWeight._wrap(codes, scales, (n, k), SHUFFLED):
        result = target.linear(x, weight, activations=activations)
        assert_right(result, answer(x, q, None, activations), TOLERANCES[activations])
    assert_right(target.linear(surrounded(target.quantize(x)), q), answer(x, q))


def test_a_packed_weight_survives_saving_copying_moving_and_packing(target):
    x, q = target.randn(6, 160), target.quantize(target.randn(50, 160))
    packed = mxfp4.pack(q)
    expected = target.linear(x, packed)

    def saved(**options):
        file = io.BytesIO()
        torch.save(packed, file)
        file.seek(0)
        return torch.load(file, weights_only=True, **options)

    on_cpu = saved(map_location="cpu")
    assert_right(mxfp4.linear(x.cpu(), on_cpu), answer(x, q).cpu())
    for weight in (
        q,
        saved(),
        on_cpu.to(target.device),
        pickle.loads(pickle.dumps(packed)),
        copy.copy(packed),
        copy.deepcopy(packed),
        packed.to("cpu").to(target.device),
        mxfp4.pack(packed),
        mxfp4.pack(packed.unpack()),
    ):
        assert torch.equal(target.linear(x, weight), expected)
        assert_same_bytes(mxfp4.pack(weight).unpack(), q)


def test_new_contents_at_the_same_addresses(target):
    x, q = target.randn(70, 512), target.quantize(target.randn(64, 512))
    for _ in range(3):
        new = target.quantize(target.randn(64, 512) * 9)
        x.normal_(), q.codes.copy_(new.codes), q.scales.copy_(new.scales)
        assert_right(target.linear(x, q), answer(x, new))


@pytest.mark.parametrize("activations", ALL_MODES)
@pytest.mark.parametrize(("m", "n", "k"), [(4, 256, 512), (16, 2112, 7168), (256, 3072, 1536)])
def test_a_graph_replayed_on_changed_inputs(gpu_target, m, n, k, activations):
    x, w = gpu_target.randn(m, k), gpu_target.randn(n, k)

    def run():
        return gpu_target.linear(x, gpu_target.quantize(w), activations=activations)

    if gpu_target.backend == "reference":
        run()  # cuBLAS must have started; our own kernels can be built during capture
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run()
    for case in range(3):
        x.normal_(), w.normal_()
        if case == 1:
            x[0, :32] *= 2.0**30
        graph.replay()
        expected = answer(x, gpu_target.quantize(w), activations=activations)
        assert_right(result, expected, TOLERANCES[activations])


@pytest.mark.large
@pytest.mark.parametrize("activations", ALL_MODES)
@pytest.mark.parametrize(
    ("m", "n", "k"),
    [(270_000, 64, 8192), (8, 540_000, 8192), (66_000, 33_000, 64)],
    ids=["x", "weight", "out"],
)
def test_more_than_2_to_the_31_elements(gpu_target, m, n, k, activations):
    if gpu_target.backend == "reference" or torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs a fast back end and 20 GiB")
    x = torch.randn(m, k, dtype=torch.bfloat16, device="cuda")
    w = torch.randn(n, k, dtype=torch.bfloat16, device="cuda")
    q = gpu_target.quantize(w)
    result = gpu_target.linear(x, q, activations=activations)
    for part in slice(0, 64), slice(-64, None):
        weight = mxfp4.quantize(w[part], backend="reference")
        expected = answer(x[part], weight, activations=activations)
        assert_right(result[part, part], expected, TOLERANCES[activations])
    del x, w, q, result
    torch.cuda.empty_cache()
