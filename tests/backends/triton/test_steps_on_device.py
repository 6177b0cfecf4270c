"""The kernels of the experts' gate and sum, forward and backward, against autograd in float64.

test_emulated_steps.py runs some of these with no GPU.
"""

import itertools
import weakref

import pytest
import torch
from torch.autograd import grad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import mxfp4
from mxfp4._ops import prepared, steps, unfused
from tests.backends.triton.test_on_device import pytestmark as needs_triton
from tests.experts import GPT_OSS, OTHER_GATES, Mixture, by_definition
from tests.support import FLOATS, relative_error

# A kernel that fails its first-use check leaves the step to torch, with a warning.
pytestmark = [needs_triton, pytest.mark.filterwarnings("error:mxfp4")]

BF16, FP16, FP32 = FLOATS
EXPERTS, GATES = 3, (GPT_OSS, mxfp4.SwiGLU(), *OTHER_GATES)


def kernel_steps(result):
    nodes = [result.grad_fn]
    for node in nodes:
        nodes += (each for each, _ in node.next_functions if each and each not in nodes)
    counts = {"_EagerStepBackward": 1, "_EagerExpertsBackward": 2}
    return sum(counts.get(type(node).__name__, 0) for node in nodes)


def picks(gpu, n, bias_dtype, ids_dtype):
    """Ids, whether each is kept, their sums and a bias. What is skipped holds NaN."""
    far = 2**32 + 1 if ids_dtype == torch.int64 else 2**31 - 1
    ids = torch.tensor([[2, 0, 2], [-1, 1, EXPERTS], [far, -1, -2]], dtype=ids_dtype, device=gpu)
    is_kept = (ids >= 0) & (ids < EXPERTS)
    # Eighths add exactly, and land on the very edges of clamps.
    sums, bias = (
        (size * torch.randn(rows, n)).round().to(gpu) / 8 for size, rows in ((32, 9), (8, 3))
    )
    sums = sums.where(is_kept.view(-1, 1), torch.nan).requires_grad_()
    return ids, is_kept, sums, bias_dtype and bias.to(bias_dtype)


def biased(sums, ids, is_kept, bias):
    total = sums if bias is None else sums + bias[ids.flatten().clamp(0, EXPERTS - 1)]
    return total.where(is_kept.view(-1, 1), 0)


def assert_same_both_ways(result, inputs, in_float64):
    assert kernel_steps(result) == 1
    wide = [tensor.detach().double().requires_grad_() for tensor in inputs]
    expected = in_float64(*wide)
    gradient = torch.randn(result.shape[::-1]).to(result).T  # which is not dense
    actual = result, *grad(result, inputs, gradient)
    for own, right in zip(
        actual, (expected, *grad(expected, wide, gradient.double())), strict=True
    ):
        rounding = torch.finfo(own.dtype).eps / 2 + 2e-6
        size = float(right.detach().square().mean().sqrt())
        torch.testing.assert_close(own.double(), right, rtol=rounding, atol=1e-5 * size)
        assert not own[right.reshape(len(right), -1).eq(0).all(1)].any()


@pytest.mark.parametrize(
    ("glu", "dtype", "bias_dtype", "interleaved", "n"),
    [
        *((glu, FP32, BF16, True, 2112) for glu in GATES),
        (GPT_OSS, BF16, BF16, True, 5760),
        (GPT_OSS, BF16, FP32, False, 2112),
        (mxfp4.GeGLU(), FP16, FP16, False, 4096),
        (mxfp4.SwiGLU(), BF16, None, False, 64),
    ],
    ids=str,
)
def test_the_gate(gpu, glu, dtype, bias_dtype, interleaved, n):
    ids, is_kept, sums, bias = picks(
        gpu, n, bias_dtype, torch.int64 if interleaved else torch.int32
    )
    given = bias if interleaved or bias is None else torch.cat((bias[:, 0::2], bias[:, 1::2]), 1)

    def in_float64(sums):
        pairs = biased(sums, ids, is_kept, bias)
        # The library's own SwiGLU has torch's clamps, whose gradient at the edge is the one wanted.
        gate = glu if isinstance(glu, mxfp4.SwiGLU) else lambda *both: by_definition(glu, *both)
        return gate(pairs[:, 0::2], pairs[:, 1::2])

    result = steps.gate_picks(dtype, None, sums, ids, EXPERTS, given, interleaved, glu)
    assert_same_both_ways(result, [sums], in_float64)


@pytest.mark.parametrize(
    ("dtype", "bias_dtype", "routing_dtype", "ids_dtype", "n"),
    [
        (BF16, BF16, FP32, torch.int64, 2880),
        (FP32, FP32, BF16, torch.int32, 1056),
        (FP16, None, FP16, torch.int64, 32),
    ],
    ids=str,
)
def test_the_sum(gpu, dtype, bias_dtype, routing_dtype, ids_dtype, n):
    ids, is_kept, sums, bias = picks(gpu, n, bias_dtype, ids_dtype)
    weights = torch.randn(3, 3).to(gpu, routing_dtype).T.where(is_kept, torch.nan).requires_grad_()

    def in_float64(sums, weights):
        outputs = biased(sums, ids, is_kept, bias).view(3, 3, n)
        return torch.einsum("tkn,tk->tn", outputs, weights.where(is_kept, 0))

    result = steps.sum_picks(dtype, None, sums, ids, weights, EXPERTS, bias)
    assert_same_both_ways(result, [sums, weights], in_float64)


@pytest.mark.parametrize("glu", GATES, ids=repr)
def test_no_gate_swallows_nan(gpu, glu):
    ids, _, sums, bias = picks(gpu, 2112, BF16, torch.int64)
    with torch.no_grad():
        sums[0, :4] = torch.tensor([torch.nan, 0.5, 0.5, torch.nan]).to(gpu) - bias[2, :4]
    result = steps.gate_picks(FP32, None, sums, ids, EXPERTS, bias, True, glu)
    (for_sums,) = grad(result, sums, torch.ones_like(result))
    assert result.isnan().nonzero().tolist() == [[0, 0], [0, 1]]
    assert for_sums[0, 1:3].isnan().all()
    assert not for_sums.flatten()[4:].isnan().any()


class Training:
    """A small layer, with a skipped pick."""

    def __init__(self, gpu, dtype=FP32):
        self.layer = Mixture(3, 32, 32, bias=BF16, interleaved=True, glu=GPT_OSS, device=gpu)
        self.experts = self.layer.pack()
        x, self.ids, weights = self.layer.inputs(5, dtype=dtype)
        self.ids[1, 0] = -1
        self.inputs, self.gradient = (x.requires_grad_(), weights.requires_grad_()), x.detach() + 1

    def __call__(self, x, weights, **options):
        return mxfp4.moe(x, self.experts, self.ids, weights, **options)

    def in_float64(self, x, weights):
        return self.layer.in_float64(x.double(), weights.double(), *self.layer.biases, self.ids)

    def both_ways(self, forward):
        return (y := forward(*self.inputs)), *grad(y, self.inputs, self.gradient.to(y))


def assert_all_close(actual, expected, tolerance=1e-2):
    """A GPU's backward products may round a gradient to 16 bits."""
    for own, right in zip(actual, expected, strict=True):
        assert relative_error(own.detach(), right.detach().double()) <= tolerance


def assert_all_equal(actual, expected):
    assert all(itertools.starmap(torch.equal, zip(actual, expected, strict=True)))


def test_a_layer_is_checked_unseen_by_checkpointing_and_gives_the_same_bits(gpu):
    layer = Training(gpu)
    steps._prepared.cache_clear(), steps._passes.cache_clear(), prepared.calls.clear()
    first = layer.both_ways(lambda *inputs: checkpoint(layer, *inputs, use_reentrant=False))
    assert kernel_steps(first[0]) == 2
    assert_all_close(first, layer.both_ways(layer.in_float64))
    assert_all_equal(first, layer.both_ways(layer))
    with torch.autocast(gpu, BF16):
        y = layer(*layer.inputs)
    assert_all_equal(first, layer.both_ways(lambda *_: y))


def test_second_derivatives_where_the_sums_depend_on_the_routing_weights(gpu):
    """The products have none, but an adapter's term is in the sums too."""
    layer = Training(gpu)
    (_, weights), ids, biases = layer.inputs, layer.ids, layer.layer.biases
    sums = torch.randn(ids.numel(), 64, device=gpu, requires_grad=True)

    def derivatives(backend):
        scaled = sums * weights.view(-1, 1) * (ids.view(-1, 1) >= 0)
        gated = steps.gate_picks(FP32, backend, scaled, ids, 3, biases[0], True, GPT_OSS)
        y = steps.sum_picks(FP32, backend, gated, ids, weights, 3, biases[1])
        assert kernel_steps(y) == (0 if backend else 2)
        firsts = grad(y, (sums, weights), y, create_graph=True)
        return *firsts, *grad(sum(each.square().sum() for each in firsts), (sums, weights))

    assert_all_close(derivatives(None), derivatives("reference"), 1e-5)


@pytest.mark.parametrize("wants", [(True, True), (True, False), (False, True)], ids=str)
def test_one_node_gives_the_bits_of_a_node_for_each_step(gpu, wants):
    layer = Training(gpu, BF16)
    x, weights = (t.detach().requires_grad_(w) for t, w in zip(layer.inputs, wants, strict=True))
    wanted = list(itertools.compress((x, weights), wants))
    apart = unfused.moe(x, layer.experts._held, layer.ids, weights, "unquantized", "even", None)
    expected = apart, *grad(apart, wanted, layer.gradient)
    for batch in (), (), (1,):  # the second call is a prepared one
        given = [tensor.view(*batch, 5, -1) for tensor in (x, layer.ids, weights)]
        y = mxfp4.moe(given[0], layer.experts, *given[1:])
        assert batch or type(y.grad_fn).__name__ == "_EagerExpertsBackward"
        assert y.shape == given[0].shape
        y = y.view(x.shape)
        assert_all_equal((y, *grad(y, wanted, layer.gradient)), expected)


def test_a_prepared_node_takes_each_layers_own_weights_and_keeps_none(gpu):
    layers = Training(gpu), Training(gpu)
    for layer in layers:
        assert_all_close(layer.both_ways(layer), layer.both_ways(layer.in_float64))
    codes = weakref.ref(layers[0].experts._held.down.codes)
    del layers
    assert codes() is None


def test_the_routing_weights_gradient_has_a_derivative_in_x(gpu):
    layer = Training(gpu)

    def second(forward):
        x, weights = layer.inputs
        y = forward(x, weights)
        (first,) = grad(y, weights, layer.gradient.to(y), create_graph=True)
        return grad(first.square().sum() + y.sum(), x)

    assert_all_close(second(layer), second(layer.in_float64), 2e-2)


def test_a_backward_pass_that_is_batched_or_watched(gpu):
    layer = Training(gpu)
    y, gradients = layer(*layer.inputs), torch.stack((layer.gradient, -2 * layer.gradient))
    _, *expected = layer.both_ways(layer.in_float64)
    batched = grad(y, layer.inputs, gradients, retain_graph=True, is_grads_batched=True)
    assert_all_close([each[1] / -2 for each in batched], expected)
    with FlopCounterMode(display=False):
        assert_all_close(grad(y, layer.inputs, layer.gradient), expected)


def test_what_is_left_to_torch(gpu):
    layer = Training(gpu)
    assert kernel_steps(layer(*layer.inputs, backend="reference")) == 0
    with FlopCounterMode(display=False):
        assert kernel_steps(layer(*layer.inputs)) == 0
    x, weights = layer.inputs
    assert mxfp4.moe(x[:0], layer.experts, layer.ids[:0], weights[:0]).shape == (0, 32)
    with torch.inference_mode():
        fixed = weights.clone()
    assert kernel_steps(layer(x, fixed)) == 1

    bias = layer.layer.biases[0].requires_grad_()
    y = layer(*layer.inputs)
    assert kernel_steps(y) == 1
    expected = grad(layer.in_float64(*layer.inputs), bias, layer.gradient.double())
    assert_all_close(grad(y, bias, layer.gradient), expected, 2e-2)


@pytest.mark.parametrize("is_gate", [True, False], ids=["gate", "sum"])
def test_a_captured_step_follows_new_routing(gpu, is_gate):
    ids, _, sums, bias = picks(gpu, 2880, BF16, torch.int64)
    sums, weights = sums.detach().nan_to_num(), torch.rand(3, 3, device=gpu)

    def both_ways():
        given = sums.detach().requires_grad_()
        if is_gate:
            y = steps.gate_picks(BF16, None, given, ids, EXPERTS, bias, True, GPT_OSS)
        else:
            y = steps.sum_picks(BF16, None, given, ids, weights, EXPERTS, bias)
        assert kernel_steps(y) == 1
        return y.detach(), *grad(y, given, y.detach())

    both_ways()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = both_ways()
    ids.copy_(ids.flip(0))
    graph.replay()
    assert_all_equal(captured, both_ways())


def test_offsets_beyond_32_bits(gpu):
    if torch.cuda.mem_get_info()[0] < 40 << 30:
        pytest.skip("needs 40 GiB")
    n, tokens = 8192, (1 << 18) + 8
    sums = torch.randn(tokens, n, device=gpu, requires_grad=True)
    ids, weights = torch.zeros(tokens, 1, dtype=torch.int32, device=gpu), sums.detach()[:, :1]

    for step in (
        lambda s: steps.gate_picks(BF16, None, s, ids[-len(s) :], 1, None, True, GPT_OSS),
        lambda s: steps.sum_picks(BF16, None, s, ids[-len(s) :], weights[-len(s) :], 1, None),
    ):
        ends = []
        for rows in sums, sums[-8:].clone():
            y = step(rows)
            assert kernel_steps(y) == 1
            ends.append([y.detach()[-8:].clone(), grad(y, rows, y.detach())[0][-8:].clone()])
        assert_all_equal(*ends)
