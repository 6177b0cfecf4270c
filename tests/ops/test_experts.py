"""`pack_experts`, `SwiGLU` and `moe`, apart from what a back end computes."""

import copy
import io
import pickle
import re
from pathlib import Path

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import mxfp4
from mxfp4._core import experts as core
from mxfp4._core.layouts import PLAIN
from mxfp4._ops import planning, prepared
from tests.experts import GPT_OSS, Mixture, assert_close, gelu_gate
from tests.support import assert_same_bytes

GATES = pytest.mark.parametrize("glu", [GPT_OSS, gelu_gate], ids=["fused", "function"])


@pytest.mark.parametrize("interleaved", [False, True])
def test_unpack_gives_back_what_was_packed(interleaved, monkeypatch):
    monkeypatch.setattr(core, "_CPU_PACKING_BYTES", 14_000)  # two experts at a time, and then one
    layer = Mixture(5, interleaved=interleaved, rotation="hadamard32")
    for actual, expected in zip(layer.pack().to("cpu").unpack(), layer.weights, strict=True):
        assert_same_bytes(actual, expected)
        assert actual.rotation == "hadamard32"


def test_packed_experts_hold_no_second_copy():
    layer = Mixture(3, 256, 512)
    assert layer.pack().nbytes * 8 == 4.25 * 3 * 3 * 256 * 512


def _through_a_file(experts):
    torch.save(experts, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@pytest.mark.parametrize(
    "clone", [copy.deepcopy, lambda e: pickle.loads(pickle.dumps(e)), _through_a_file]
)
def test_copies_give_the_same_answers(clone):
    layer = Mixture(bias=torch.bfloat16, glu=GPT_OSS, rotation="hadamard32")
    experts, (x, *routing) = layer.pack(), layer.inputs(5)
    assert torch.equal(mxfp4.moe(x, clone(experts), *routing), mxfp4.moe(x, experts, *routing))


def test_the_number_of_ranks_is_saved_and_reaches_a_traced_call(monkeypatch):
    layer, seen, prepare = Mixture(), [], planning.prepare
    experts = _through_a_file(mxfp4.pack_experts(*layer.weights, ranks=7)).to("cpu")
    monkeypatch.setattr(prepared, "calls", {})
    monkeypatch.setattr(planning, "prepare", lambda c, n: seen.append(c.ranks) or prepare(c, n))
    x, *routing = layer.inputs(5)
    traced = torch.compile(lambda x: mxfp4.moe(x, experts, *routing), backend="eager")
    assert torch.equal(traced(x), mxfp4.moe(x, layer.pack(), *routing))
    assert seen == [7, 1]
    assert layer.pack().__getstate__()["version"] == 1  # which the last release reads


@pytest.mark.parametrize(("ranks", "error"), [(0, ValueError), (2.0, TypeError), (True, TypeError)])
def test_a_bad_number_of_ranks_is_refused(ranks, error):
    with pytest.raises(error, match="ranks must be"):
        mxfp4.pack_experts(*Mixture().weights, ranks=ranks)


def test_a_later_format_is_refused():
    experts = Mixture().pack()
    with pytest.raises(ValueError, match=r"format 3.*upgrade"):
        experts.__setstate__(experts.__getstate__() | {"version": 3})


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_experts_in_the_plain_layout(backend, monkeypatch):
    """As they are when another kind of device has packed them."""
    monkeypatch.setattr(mxfp4.PackedWeight, "_fastest_layout", lambda device: PLAIN)
    layer = Mixture()
    x, *routing = layer.inputs(7)
    assert_close(mxfp4.moe(x, layer.pack(), *routing, backend=backend), layer.answer(x, *routing))


def test_the_number_of_threads_changes_no_bit():
    layer = Mixture(40, 256, 128)
    experts, (x, ids, weights), before = layer.pack(), layer.inputs(300), torch.get_num_threads()
    ids[:, 0] = 3  # this expert gets all the threads, and the others one each
    results = []
    try:
        for threads in 1, 2, 3:
            torch.set_num_threads(threads)
            results.append(mxfp4.moe(x, experts, ids, weights))
    finally:
        torch.set_num_threads(before)
    assert_close(results[0], layer.answer(x, ids, weights))
    assert all(torch.equal(result, results[0]) for result in results)


@GATES
def test_a_compiled_call_follows_new_tokens_and_routing(glu):
    layer = Mixture(bias=torch.bfloat16, glu=glu)
    experts = layer.pack()

    def moe(x, ids, weights):
        return mxfp4.moe(x, experts, ids, weights, activations="fp8")

    torch.compiler.reset()
    compiled = torch.compile(moe, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(*(inputs := layer.inputs(5))), moe(*inputs))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert torch.equal(compiled(*(inputs := layer.inputs(9))), moe(*inputs))


@GATES
def test_tracers_and_views_see_the_call(glu):
    layer = Mixture(glu=glu)
    experts, (x, ids, weights) = layer.pack(), layer.inputs(5)

    def moe(x, ids, weights):
        return mxfp4.moe(x, experts, ids, weights)

    expected = moe(x, ids, weights)
    assert torch.equal(make_fx(moe)(*layer.inputs(5))(x, ids, weights), expected)
    assert torch.equal(torch.func.functionalize(moe)(x, ids, weights), expected)
    assert torch.equal(moe(x, ids, torch._neg_view(weights)), -expected)
    with FakeTensorMode(allow_non_fake_inputs=True) as mode:
        assert moe(*map(mode.from_tensor, (x, ids, weights))).shape == x.shape


@pytest.mark.parametrize("name", ["x", "topk_ids", "topk_weights", "bias", "codes"])
def test_freed_memory_is_refused(name):
    layer = Mixture(bias=torch.float32)
    experts, inputs = layer.pack(), [t.clone() for t in layer.inputs(5)]
    mxfp4.moe(inputs[0], experts, *inputs[1:])
    tensors = dict(zip(["x", "topk_ids", "topk_weights"], inputs, strict=True))
    (tensors | {"bias": layer.biases[1], "codes": experts._held.down.codes})[
        name
    ].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match=f"{name}.* has been freed"):
        mxfp4.moe(experts=experts, **tensors)


def test_a_call_is_never_taken_for_an_earlier_one_of_the_same_shapes():
    """Each differs from the one before in a single respect."""
    layer = Mixture(4, 64, 32, bias=torch.float32)  # both biases are [4, 64]
    inputs, options, (first, second) = list(layer.inputs(5)), {}, layer.biases

    def check():
        for _ in range(2):
            result = mxfp4.moe(inputs[0], layer.pack(), *inputs[1:], **options)
            mode = options.get("activations", "unquantized")
            assert_close(result, layer.answer(*inputs, **options), mode)

    check()
    for name, value in [
        ("interleaved", True),
        ("glu", GPT_OSS),
        ("biases", [first.bfloat16(), second]),
        ("biases", [first, None]),
        ("biases", [None, first]),
    ]:
        setattr(layer, name, value)
        check()
    for options["activations"], options["rule"] in ("mxfp4", "even"), ("mxfp4", "ceil"):
        check()
    inputs[1] = inputs[1].T.contiguous().T
    check()
    assert mxfp4.moe(inputs[0].requires_grad_(), layer.pack(), *inputs[1:], **options).requires_grad


LAYER = Mixture()
GATE_UP, DOWN = LAYER.weights
X, IDS, WEIGHTS = LAYER.inputs(3)


def stack(*shape):
    return mxfp4.quantize(torch.zeros(shape))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"gate_up": torch.zeros(4, 128, 96)}, TypeError, "gate_up must be an MXFP4Tensor"),
        ({"down": stack(96, 64)}, ValueError, "stack the experts"),
        ({"gate_up": stack(4, 64, 96)}, ValueError, "no gate"),
        ({"glu": None}, ValueError, "no gate"),
        ({"gate_up": stack(3, 128, 96)}, ValueError, r"needs \(4, 128, 96\)"),
        ({"gate_up": stack(4, 96, 128)}, ValueError, r"needs \(4, 128, 96\)"),
        ({"gate_up": stack(0, 128, 96), "down": stack(0, 96, 64)}, ValueError, "positive"),
        ({"down": DOWN.to("meta")}, ValueError, "down is on meta"),
        ({"gate_up_bias": torch.zeros(4, 64)}, ValueError, r"must be \(4, 128\)"),
        ({"down_bias": torch.zeros(4, 96).int()}, TypeError, "down_bias must be"),
        ({"glu": mxfp4.SwiGLU}, TypeError, r"SwiGLU\(...\)"),
        ({"glu": "silu"}, TypeError, "function of"),
        ({"interleaved": "yes"}, TypeError, "True or False"),
    ],
)
def test_bad_experts(change, error, message):
    with pytest.raises(error, match=message):
        mxfp4.pack_experts(**{"gate_up": GATE_UP, "down": DOWN} | change)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"experts": GATE_UP}, TypeError, "pack_experts"),
        ({"x": X.double()}, TypeError, "float64"),
        ({"x": mxfp4.quantize(X)}, TypeError, "x must be a torch.Tensor"),
        ({"x": X[:, :64]}, ValueError, r"need \[..., 96\]"),
        ({"x": X.to("meta")}, ValueError, "x is on meta"),
        ({"topk_ids": WEIGHTS}, TypeError, "int32 or int64"),
        ({"topk_ids": IDS.tolist()}, TypeError, "not list"),
        ({"topk_ids": IDS[:2]}, ValueError, "one row of picks for each token"),
        ({"topk_ids": IDS[:, 0]}, ValueError, "one row of picks for each token"),
        ({"topk_ids": IDS.to("meta")}, ValueError, "topk_ids is on meta"),
        ({"topk_weights": IDS}, TypeError, "topk_weights must be"),
        ({"topk_weights": WEIGHTS[:, :1]}, ValueError, r"but topk_ids has \(3, 2\)"),
        ({"topk_weights": WEIGHTS.to("meta")}, ValueError, "topk_weights is on meta"),
        ({"activations": "int4"}, ValueError, "unknown activations"),
        ({"rule": "up"}, ValueError, "unknown rule"),
        ({"out": X.float()}, TypeError, "pass another out"),
        ({"out": X[:2]}, ValueError, "out has shape"),
        ({"backend": "cublas"}, ValueError, "unknown backend"),
        (
            {"experts": mxfp4.pack_experts(GATE_UP, DOWN, glu=lambda gate, up: gate[:, :32])},
            ValueError,
            r"glu returned shape \(6, 32\)",
        ),
    ],
)
def test_bad_calls(change, error, message):
    good = {"x": X, "experts": LAYER.pack(), "topk_ids": IDS, "topk_weights": WEIGHTS}
    mxfp4.moe(**good)
    with pytest.raises(error, match=message):
        mxfp4.moe(**good | change)


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"alpha": "1"}, TypeError),
        ({"alpha": torch.ones(())}, TypeError),
        ({"up_offset": float("nan")}, ValueError),
        ({"limit": 0}, ValueError),
        ({"limit": -7}, ValueError),
    ],
)
def test_bad_gates(options, error):
    with pytest.raises(error, match=next(iter(options))):
        mxfp4.SwiGLU(**options)


def test_an_infinite_limit_is_no_limit():
    assert mxfp4.SwiGLU(1, float("inf"), 0) == mxfp4.SwiGLU()


def test_the_example_in_the_docs_runs():
    page = (Path(__file__).parents[2] / "docs" / "experts.md").read_text("utf-8")
    exec(re.findall(r"```python\n(.*?)```", page, re.S)[0], names := {})
    assert names["y"].shape == names["x"].shape
