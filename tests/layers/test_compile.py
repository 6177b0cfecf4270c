import io

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

import mxfp4
from tests.support import MODES, assert_same_bytes


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


def randn(*shape, device):
    return torch.randn(shape).to(device, torch.bfloat16)


def mlp(device, activations="mxfp4", **options):
    # ReLU is exact, so compiled and eager results must be equal.
    model = torch.nn.Sequential(torch.nn.Linear(64, 96), torch.nn.ReLU(), torch.nn.Linear(96, 40))
    mxfp4.nn.quantize_model(model.to(device, torch.bfloat16), activations=activations, **options)
    return model


@pytest.mark.parametrize("rotation", [None, "hadamard32"])
@pytest.mark.parametrize("kind", [*MODES, "quantised already"])
def test_opcheck_linear(device, kind, rotation):
    x, bias = randn(2, 3, 96, device=device), randn(40, device=device)
    weight = mxfp4.pack(mxfp4.quantize(randn(40, 96, device=device), rotation=rotation))
    q = mxfp4.quantize(x, rotation=rotation)
    inputs, activations = ((x, None), kind) if kind in MODES else ((q.codes, q.scales), "mxfp4")
    operands = *inputs, weight._codes, weight._scales, bias, 40, 96
    options = torch.bfloat16, weight._layout.name, rotation, activations, "even", None
    results = torch.library.opcheck(torch.ops.mxfp4.linear.default, (*operands, *options))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize("rotation", [None, "hadamard32"])
def test_opcheck_quantize(device, rotation):
    arguments = randn(64, 5, device=device).T, "rceil", rotation, None
    results = torch.library.opcheck(torch.ops.mxfp4.quantize.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    "options", [{}, {"activations": "unquantized"}, {"rotation": "hadamard32"}]
)
def test_one_graph_serves_every_batch_size(device, options):
    model, counter = mlp(device, **options), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for batch in 2, 7, 130:
        x = randn(batch, 64, device=device)
        assert torch.equal(compiled(x), model(x))
    assert counter.frame_count == 1


def test_layers_of_one_shape_share_a_graph_but_not_weights_or_settings(device):
    compiled = torch.compile(lambda model, x: model(x), backend="aot_eager", fullgraph=True)
    x = randn(3, 64, device=device)
    for options in {}, {}, {"rotation": "hadamard32"}, {"rule": "floor"}:
        model = mlp(device, **options)
        assert torch.equal(compiled(model, x), model(x))
    assert counters["stats"]["unique_graphs"] == 3


@pytest.mark.parametrize("dynamic", [False, True])
def test_reduce_overhead(device, dynamic):
    model = mlp(device)
    compiled = torch.compile(model, fullgraph=True, dynamic=dynamic, mode="reduce-overhead")
    for batch in (4, 9) if dynamic else (4,):
        for step in range(5):  # on a GPU: a warm-up, a recording, then replays
            if step == 4:
                model.load_state_dict(mlp(device).state_dict())
            x = randn(batch, 64, device=device)
            with torch.no_grad():
                assert torch.equal(compiled(x), model(x))
    if device == "cuda":
        assert not counters["inductor"]["cudagraph_skips"]


@pytest.mark.parametrize("pack", [mxfp4.pack, lambda weight: weight])
def test_the_functions(device, pack):
    def function(x, weight, out):
        q = mxfp4.quantize(x, "floor")
        mxfp4.linear(x, weight, activations="unquantized", out_dtype=out.dtype, out=out)
        return mxfp4.linear(q, weight), q

    x, weight = randn(5, 64, device=device), pack(mxfp4.quantize(randn(40, 64, device=device)))
    outs = torch.zeros(2, 5, 40, device=device)
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    (actual, actual_q), (expected, q) = compiled(x, weight, outs[0]), function(x, weight, outs[1])
    assert torch.equal(actual, expected)
    assert torch.equal(outs[0], outs[1])
    assert_same_bytes(actual_q, q)


def test_a_compiled_call_is_still_checked(device):
    compiled = torch.compile(mlp(device), backend="aot_eager")
    with pytest.raises(ValueError, match=r"needs \[..., 64\]"):
        compiled(randn(2, 32, device=device))


def test_a_compiled_model_has_the_same_gradient(device):
    model, x = mlp(device), randn(2, 64, device=device).requires_grad_()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    actual, expected = (torch.autograd.grad(f(x).sum(), x)[0] for f in (compiled, model))
    assert expected.any()
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("strict", [False, True])
def test_export(device, strict):
    model, stream = mlp(device, rotation="hadamard32"), io.BytesIO()
    example, x = randn(3, 64, device=device), randn(11, 64, device=device)
    model(example)  # a prepared call must not hide the product from the tracer
    shapes = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(model, (example,), dynamic_shapes=shapes, strict=strict)
    torch.export.save(program, stream)
    assert torch.equal(torch.export.load(io.BytesIO(stream.getvalue())).module()(x), model(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_jit_trace_records_the_product(device):
    model, x = mlp(device), randn(3, 64, device=device)
    model(x)
    traced = torch.jit.trace(lambda x: model(x), randn(3, 64, device=device), check_trace=False)
    assert torch.equal(traced(x), model(x))
