"""What every back end that runs experts must compute."""

import pytest
import torch

import mxfp4
from mxfp4._backends import BACKENDS
from mxfp4._ops import planning, prepared
from tests.experts import CONTRACT, GPT_OSS, Mixture, assert_close, gelu_gate
from tests.support import ALL_MODES, FLOATS, relative_error

GATES = pytest.mark.parametrize("glu", [GPT_OSS, gelu_gate], ids=["fused", "function"])


def mixture(target, *sizes, **options):
    if "gate_up" not in BACKENDS[target.backend].implements:
        pytest.skip("it has no kernels for experts")
    return Mixture(*sizes, device=target.device, **options)


def check(target, layer, x, ids, weights, activations="unquantized", rule="even"):
    options = {"activations": activations, "rule": rule}
    result = mxfp4.moe(x, layer.pack(), ids, weights, backend=target.backend, **options)
    assert result.dtype == x.dtype
    assert_close(result, layer.answer(x, ids, weights, **options), activations)
    return result


@pytest.mark.parametrize("activations", ALL_MODES)
@pytest.mark.parametrize("tokens", [1, 37])
def test_moe_contract(target, tokens, activations):
    layer = mixture(target, 5, 288, 160, bias=torch.bfloat16, glu=GPT_OSS)
    inputs = layer.inputs(tokens, top_k=3)
    result = check(target, layer, *inputs, activations)
    unrounded = layer.answer(*inputs, activations, rounds=False)
    assert relative_error(result, unrounded) <= CONTRACT[activations]


@pytest.mark.parametrize("activations", ALL_MODES)
@pytest.mark.parametrize("dtype", FLOATS[1:])
def test_moe_keeps_the_precision_of_its_input(target, dtype, activations):
    layer = mixture(target, bias=dtype)
    x, ids, weights = layer.inputs(9, dtype=dtype)
    check(target, layer, x, ids.int(), weights.to(dtype), activations, rule="rceil")


@GATES
@pytest.mark.parametrize("interleaved", [False, True])
def test_moe_orders_of_rows(target, interleaved, glu):
    layer = mixture(target, bias=torch.float32, interleaved=interleaved, glu=glu)
    check(target, layer, *layer.inputs(9))


@GATES
@pytest.mark.parametrize("activations", ALL_MODES)
def test_moe_rotates_both_inputs(target, activations, glu):
    layer = mixture(target, rotation="hadamard32", glu=glu)
    check(target, layer, *layer.inputs(9), activations)


@pytest.mark.parametrize("sizes", [(1, 32, 32), (3, 32, 288), (70, 64, 32), (2, 1056, 96)])
def test_moe_sizes(target, sizes):
    layer = mixture(target, *sizes)
    check(target, layer, *layer.inputs(11))


@pytest.mark.parametrize("routing", ["one expert", "twice", "skewed"])
def test_moe_uneven_routing(target, routing):
    layer = mixture(target, 12, 64, 32, bias=torch.bfloat16)
    x, ids, weights = layer.inputs(150)
    if routing == "one expert":
        ids[:] = 11
    elif routing == "twice":
        ids[:, 1] = ids[:, 0]
    else:
        ids[:, 0] = 5
    check(target, layer, x, ids, weights)


@GATES
@pytest.mark.parametrize("tokens", [1, 10])
def test_moe_skipped_picks_add_nothing(target, tokens, glu):
    layer = mixture(target, 12, bias=torch.bfloat16, glu=glu)
    x, ids, weights = layer.inputs(tokens, top_k=5)
    # Two of these would be good ids if they were cut to 32 bits.
    ids[:, :4] = torch.tensor([-1, 12, 2**32 + 1, -(2**63)])
    weights[:, :4] = torch.tensor([torch.nan, torch.inf, 1, 1])
    ids[1::3] = 12
    x[1::3] = torch.nan
    result = check(target, layer, x, ids, weights)
    assert not result[1::3].any()
    assert not check(target, layer, x, torch.full_like(ids, -1), weights).any()


@pytest.mark.parametrize("total", [12, 96])
@pytest.mark.parametrize("tokens", [7, 70])
def test_moe_on_a_rank_is_right_however_many_picks_it_keeps(target, tokens, total):
    layer = mixture(target, 12)
    x, ids, weights = layer.inputs(tokens, top_k=5)
    experts, ids = mxfp4.pack_experts(*layer.weights, ranks=8), torch.randint_like(ids, total)
    result = mxfp4.moe(x, experts, ids, weights, backend=target.backend)
    assert_close(result, layer.answer(x, ids, weights))


@pytest.mark.parametrize("activations", ALL_MODES)
def test_moe_nan_reaches_exactly_the_tokens_that_it_feeds(target, activations):
    layer = mixture(target, glu=GPT_OSS)  # whose limit must not swallow it
    x, ids, weights = layer.inputs(9, top_k=1)
    ids[:, 0] = torch.arange(9) % 3
    x[0, 40] = torch.nan
    layer.weights[0].scales[1, 5, 0] = layer.weights[0].scales[3] = layer.weights[1].scales[3] = 255
    result = mxfp4.moe(
        x, layer.pack(), ids, weights, activations=activations, backend=target.backend
    )
    is_fed = (ids == 1) | x.isnan().any(1, keepdim=True)
    assert torch.equal(result.isnan(), is_fed.expand_as(result))


def test_moe_gate_is_right_far_from_zero(target):
    layer = mixture(target)
    x, ids, weights = layer.inputs(9, dtype=torch.float32)
    sizes = 10.0 ** torch.tensor([-12, -4, -1, 0, 1, 1.5, 2, 6, 14]).to(x)
    check(target, layer, x * sizes[:, None], ids, weights)


@GATES
def test_moe_takes_any_leading_shape_and_strides(target, glu):
    layer = mixture(target, glu=glu)
    experts, inputs = layer.pack(), layer.inputs(6)

    def moe(x, ids, weights, **options):
        return mxfp4.moe(x, experts, ids, weights, backend=target.backend, **options)

    expected = moe(*inputs)
    strided = [t.repeat_interleave(2, -1)[..., 1::2].view(2, 3, -1) for t in inputs]
    assert torch.equal(moe(*strided), expected.view(2, 3, -1))
    assert_close(moe(*(t[0] for t in inputs)), layer.answer(*inputs)[0])
    assert moe(*(t[:0] for t in inputs)).shape == (0, layer.hidden)
    assert not moe(inputs[0], *(t[:, :0] for t in inputs[1:])).any()
    for out in torch.empty_like(expected), torch.empty_like(expected.T.contiguous()).T, inputs[0]:
        assert moe(*inputs, out=out) is out
        assert torch.equal(out, expected)


@GATES
def test_moe_works_through_a_long_batch_in_pieces(target, glu, monkeypatch):
    layer = mixture(target, glu=glu)
    monkeypatch.setattr(planning, "SCRATCH_BYTES", 20_000)
    monkeypatch.setattr(prepared, "calls", {})
    x, ids, weights = layer.inputs(11)
    if glu is GPT_OSS:
        piece = planning.piece_tokens(BACKENDS[target.backend], layer.described(x, ids, weights)[0])
    else:
        piece = planning.unfused_piece_tokens(layer.pack()._held, top_k=2)
    assert 1 < piece <= 4
    check(target, layer, x, ids, weights)


@pytest.mark.parametrize("activations", ALL_MODES)
def test_moe_gives_the_same_bits_again(target, activations):
    layer = mixture(target, 24, 256, 128)
    experts, (x, ids, weights) = layer.pack(), layer.inputs(100, top_k=4)
    options = {"activations": activations, "backend": target.backend}
    first = mxfp4.moe(x, experts, ids, weights, **options)
    assert all(torch.equal(mxfp4.moe(x, experts, ids, weights, **options), first) for _ in range(3))


@GATES
@pytest.mark.parametrize("tokens", [1, 40])
def test_moe_graph_follows_new_routing(gpu_target, tokens, glu):
    layer = mixture(gpu_target, 8, glu=glu)
    experts, inputs = layer.pack(), layer.inputs(tokens)
    mxfp4.moe(inputs[0], experts, *inputs[1:], backend=gpu_target.backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = mxfp4.moe(inputs[0], experts, *inputs[1:], backend=gpu_target.backend)
    for held, new in zip(inputs, layer.inputs(tokens), strict=True):
        held.copy_(new)
    graph.replay()
    assert_close(result, layer.answer(*inputs))


@pytest.mark.large
def test_moe_past_two_gigabytes(gpu_target):
    count, layer = 520, mixture(gpu_target, 2, 2048, 2048)

    def padded(weights):
        zeros = (t.new_zeros((count - 2, *t.shape[1:])) for t in (weights.codes, weights.scales))
        return mxfp4.MXFP4Tensor(
            *map(torch.cat, zip(zeros, (weights.codes, weights.scales), strict=True))
        )

    gate_up, down = map(padded, layer.weights)
    assert gate_up.codes.nbytes > 2**31
    x, ids, weights = layer.inputs(5)
    experts = mxfp4.pack_experts(gate_up, down)
    result = mxfp4.moe(x, experts, ids + count - 2, weights, backend=gpu_target.backend)
    assert_close(result, layer.answer(x, ids, weights))
