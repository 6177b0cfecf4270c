"""The gradients that a call on any back end must pass to its input."""

import pytest
import torch

import mxfp4
from mxfp4._backends import expanded
from mxfp4._core.experts import Stack, pack_stack, stack_of
from mxfp4._core.rotation import hadamard_matrix
from mxfp4._ops.gradients import input_gradient
from tests.experts import GPT_OSS, Mixture
from tests.support import CONTRACT, FLOATS, assert_right, relative_error, values_of

ROTATIONS = pytest.mark.parametrize("rotation", [None, "hadamard32"])
# Where bfloat16 is multiplied as such, a gradient or a rotated weight may be rounded to it first.
ROUNDED_FIRST = 4e-3


def upright(weight):
    values = values_of(weight).cpu()
    if not weight.rotation:
        return values
    return (values.unflatten(-1, (-1, 32)) @ hadamard_matrix().double() / 32**0.5).flatten(-2)


def gradient_of(target, weight, incoming, **options):
    x = incoming.new_ones((*incoming.shape[:-1], weight.shape[1])).requires_grad_()
    y = target.linear(x, weight, activations="unquantized", **options)
    return torch.autograd.grad(y, x, incoming)[0].cpu()


def dense_stack(weight):
    form = weight._layout.name, weight.rotation
    return Stack(weight._codes, weight._scales, None, (1, *weight.shape), *form)


def assert_picks_are_right(actual, incoming, weights, ids, tolerance):
    """Of `weights` [E, N, K] with no rotation, on the tensors' own device."""
    assert not actual[(ids < 0) | (ids >= weights.shape[0])].any()
    for expert, values in enumerate(values_of(weights)):
        rows = ids == expert
        assert_right(actual[rows], incoming[rows].double() @ values, tolerance)


@pytest.fixture
def kernel_target(gpu_target):
    if gpu_target.backend == "reference":
        pytest.skip("it has no kernel")
    return gpu_target


@ROTATIONS
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("m", "n", "k"), [(1, 1, 32), (3, 70, 96), (7, 129, 288), (200, 33, 544), (389, 200, 160)]
)
def test_the_input_gradient(target, m, n, k, dtype, rotation):
    plain = mxfp4.quantize(target.randn(n, k), rotation=rotation)
    incoming = target.randn(m, n, dtype=dtype)
    tolerance = ROUNDED_FIRST if rotation and dtype == torch.bfloat16 else 1e-5
    for weight in plain, mxfp4.pack(plain):
        actual = gradient_of(target, weight, incoming)
        assert actual.dtype == dtype
        assert_right(actual, incoming.double().cpu() @ upright(plain), tolerance)


@pytest.mark.parametrize("name", CONTRACT)
def test_the_input_gradient_at_any_scale(target, name):
    incoming, w = CONTRACT[name](torch.randn(5, 64), torch.randn(64, 128))
    weight, incoming = mxfp4.pack(target.quantize(w)), incoming.bfloat16()
    actual = gradient_of(target, weight, incoming.to(target.device))
    assert_right(actual, incoming.double() @ upright(weight))


def test_nan_reaches_only_its_own_row_or_block_of_a_gradient(target):
    w, incoming = torch.randn(40, 96), torch.randn(4, 40)
    w[33, 40] = incoming[2, 7] = torch.nan
    expected = torch.zeros(4, 96, dtype=torch.bool)
    expected[2] = expected[:, 32:64] = True
    actual = gradient_of(target, mxfp4.pack(target.quantize(w)), incoming.to(target.device))
    assert torch.equal(actual.isnan(), expected)


def test_a_gradient_of_any_strides_and_leading_sizes(target):
    weight = target.weight(48, 64)
    for incoming in (
        target.randn(48, 3, 2).permute(2, 1, 0),
        target.randn(1, 1).expand(5, 48),
        target.randn(48),
        target.randn(0, 48),
    ):
        actual = gradient_of(target, weight, incoming)
        assert_right(actual, incoming.double().cpu() @ upright(weight))


@ROTATIONS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("picks", "ids_dtype"), [(5, torch.int32), (700, torch.int64)])
def test_each_pick_passes_through_its_own_expert(target, picks, ids_dtype, dtype, rotation):
    weights = mxfp4.quantize(target.randn(4, 96, 160), rotation=rotation)
    # Expert 1 has no pick, 3 has most, and two ids are out of range.
    ids = torch.tensor([3, -1, 0, 3, 4, 3, 2])[torch.arange(picks) % 7]
    incoming, is_kept = torch.randn(picks, 96), (ids >= 0) & (ids < 4)
    incoming[~is_kept] = torch.nan
    operands = incoming.to(target.device), stack_of(pack_stack(weights), None, 4)
    actual = input_gradient(
        *operands, ids.to(target.device, ids_dtype), dtype, target.backend
    ).cpu()
    expected = torch.einsum("pn,pnk->pk", incoming.double(), upright(weights)[ids.clamp(0, 3)])
    tolerance = ROUNDED_FIRST if dtype == torch.bfloat16 else 1e-5
    assert_right(actual[is_kept], expected[is_kept], tolerance)
    assert not actual[~is_kept].any()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 1e-2)])
def test_experts_pass_the_float_models_gradients(target, dtype, tolerance):
    layer = Mixture(bias=torch.float32, glu=GPT_OSS, device=target.device)
    x, ids, weights = layer.inputs(21, top_k=3, dtype=dtype)
    ids[0, 0], ids[1, 2] = -1, layer.count
    ours = [t.requires_grad_() for t in (x, weights, *layer.biases)]
    theirs = [t.detach().double().requires_grad_() for t in ours]
    result = mxfp4.moe(x, layer.pack(), ids, weights, backend=target.backend)
    incoming = torch.randn_like(result)
    expected = torch.autograd.grad(layer.in_float64(*theirs, ids), theirs, incoming.double())
    for actual, right in zip(torch.autograd.grad(result, ours, incoming), expected, strict=True):
        assert relative_error(actual, right) <= tolerance


@pytest.mark.parametrize(("m", "n", "k"), [(1, 1033, 96), (70, 329, 416), (300, 200, 288)])
@pytest.mark.parametrize("out_dtype", [torch.bfloat16, torch.float32])
def test_a_ragged_gradient_beside_nan(target, m, n, k, out_dtype):
    """The sum runs down the weight, and so into its padding and the gradient's next row."""
    plain = mxfp4.quantize(target.randn(n, k))
    weight = mxfp4.pack(plain)
    _, is_scale = weight._layout.pack(plain.codes, torch.ones_like(plain.scales))
    weight._scales[is_scale == 0] = 255
    rows = target.randn(m + 1, n)
    rows[m] = rows[1::2, 0] = torch.nan
    actual = input_gradient(rows[:m], dense_stack(weight), None, out_dtype, target.backend)
    assert actual[1::2].isnan().all()
    assert_right(actual[::2], rows[:m:2].double() @ values_of(plain), 1e-5)


@pytest.mark.parametrize(
    ("m", "dtype"),
    [
        *((m, torch.bfloat16) for m in (1, 30, 64, 250, 1100)),
        *((m, dtype) for m in (9, 1100) for dtype in (torch.float16, torch.float32)),
    ],
)
def test_the_gradient_of_a_large_layer(gpu_target, m, dtype, monkeypatch):
    """Sums of one sign show a matrix unit's truncation, and a partial sum that was rounded."""
    monkeypatch.setattr(expanded, "_GPU_PIECE_ELEMENTS", 14336 * 700)  # three, of 21 blocks or so
    w, incoming = gpu_target.randn(14336, 1984), gpu_target.randn(m, 14336, dtype=dtype)
    w[:, ::2], incoming[::2] = w[:, ::2].abs(), incoming[::2].abs()
    weight = mxfp4.pack(gpu_target.quantize(w))
    actual = gradient_of(gpu_target, weight, incoming)
    assert_right(actual, (incoming.double() @ values_of(weight)).cpu(), 1e-5)
    assert torch.equal(gradient_of(gpu_target, weight, incoming), actual)
    assert torch.backends.cuda.matmul.allow_bf16_reduced_precision_reduction


@pytest.mark.parametrize(("count", "picks"), [(5, 3), (5, 3001), (300, 50), (300, 3001)])
def test_ragged_groups_of_picks(gpu_target, count, picks):
    weights = mxfp4.quantize(gpu_target.randn(count, 352, 288))
    ids = torch.randint(-1, count + 1, (picks,), device=gpu_target.device)
    ids[ids == 2], ids[::2] = 0, count - 1  # an empty group, and one of many tiles
    incoming = gpu_target.randn(picks, 352).float()  # which rounding to bfloat16 leaves as it is
    incoming[(ids < 0) | (ids == count)] = torch.nan
    arguments = incoming, stack_of(pack_stack(weights), None, count), ids, torch.bfloat16
    actual = input_gradient(*arguments, gpu_target.backend)
    assert_picks_are_right(actual, incoming, weights, ids, 1e-5)
    assert torch.equal(input_gradient(*arguments, gpu_target.backend), actual)


@pytest.mark.parametrize("picks", [3, 3001])
def test_a_captured_backward_pass_follows_new_routing(kernel_target, picks):
    """A capture fails at any synchronisation."""
    weights = mxfp4.quantize(kernel_target.randn(5, 352, 288))
    incoming = kernel_target.randn(picks, 352).float()
    ids = torch.zeros(picks, dtype=torch.int64, device=kernel_target.device)
    arguments = incoming, stack_of(pack_stack(weights), None, 5), ids, torch.bfloat16
    input_gradient(*arguments, kernel_target.backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = input_gradient(*arguments, kernel_target.backend)
    for _ in range(2):
        ids.random_(-1, 5)
        graph.replay()
        assert_picks_are_right(actual, incoming, weights, ids, 1e-5)


@pytest.mark.parametrize("m", [1, 300])
def test_a_graph_captures_autograds_backward_pass(kernel_target, m):
    weight, incoming = kernel_target.weight(200, 288), kernel_target.randn(m, 200)

    def step():
        x = incoming.new_ones(m, 288).requires_grad_()
        y = kernel_target.linear(x, weight, activations="unquantized")
        return torch.autograd.grad(y, x, incoming)[0]

    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        actual = step()
    incoming.normal_()
    graph.replay()
    assert_right(actual, incoming.double() @ values_of(weight), 1e-5)


def test_few_rows_do_not_expand_the_weight(kernel_target):
    weight, incoming = kernel_target.weight(14336, 1984), kernel_target.randn(1, 14336)
    arguments = incoming, dense_stack(weight), None, torch.bfloat16, kernel_target.backend
    input_gradient(*arguments)
    torch.cuda.reset_peak_memory_stats()
    input_gradient(*arguments)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() < weight.nbytes / 4


@pytest.mark.large
@pytest.mark.parametrize(
    ("count", "picks", "n", "k"),
    [(2, 2**17 + 9, 2**14, 32), (2, 2**17 + 9, 32, 2**14), (1025, 9, 4096, 4096)],
    ids=["gradient", "result", "weights"],
)
def test_backward_offsets_past_2_to_the_31(kernel_target, count, picks, n, k):
    """Only the last expert and the last picks hold anything."""
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 20 << 30:
        pytest.skip("needs 20 GiB")
    last = kernel_target.weight(n, k)
    held = [t.new_zeros(count * len(t), t.shape[1]) for t in (last._codes, last._scales)]
    held[0][-n:], held[1][-n:] = last._codes, last._scales
    incoming = last._codes.new_zeros((picks, n), dtype=torch.bfloat16)
    incoming[-9:] = kernel_target.randn(9, n)
    ids = torch.full((picks,), count - 1, device=kernel_target.device)
    stack = Stack(*held, None, (count, n, k), last._layout.name, None)
    actual = input_gradient(incoming, stack, ids, torch.bfloat16, kernel_target.backend)
    assert_right(actual[-9:], incoming[-9:].double() @ values_of(last), 1e-5)
    assert not actual[:-9].any()
