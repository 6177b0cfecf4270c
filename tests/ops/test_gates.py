"""How gates other than SwiGLU are planned, traced and stored."""

import io

import pytest
import torch

import mxfp4
from mxfp4._backends import BACKENDS
from mxfp4._backends.base import unfused_pick_bytes
from mxfp4._backends.call import Call
from mxfp4._backends.fields import with_gates
from mxfp4._backends.gemm import Gemm
from mxfp4._core.gates import KINDS, SiTU, StepSwiGLU
from mxfp4._ops import dispatched, planning
from tests.experts import GPT_OSS, OTHER_GATES, Mixture, assert_close, gelu_gate
from tests.fusion import Fused
from tests.support import MODES, Target

GPU = torch.device("cuda", 0)
every_gate = pytest.mark.parametrize("glu", OTHER_GATES, ids=repr)


def test_every_kind_is_tested():
    assert {glu._kind for glu in (GPT_OSS, *OTHER_GATES)} == KINDS.keys()


@pytest.fixture(params=["hopper", "mma", "gfx950", "triton"])
def gpu(request, monkeypatch):
    """Plans for one of its targets, and has the reference behind it."""
    usual = BACKENDS[request.param]
    backend = type(usual)(next(iter(usual.targets)))
    monkeypatch.setattr(planning, "candidates", lambda *_: [backend, BACKENDS["reference"]])
    return backend


def gates_chosen(call):
    return [(c.backend, c.call.first.epilogue.glu) for c in planning.first_choices(call)]


@pytest.mark.parametrize("mode", MODES)
def test_a_gpu_applies_each_gate_in_its_experts(gpu, mode):
    held = Mixture(bias=torch.bfloat16, rotation="hadamard32").pack()._held
    for glu in GPT_OSS, *OTHER_GATES:
        call = Call.experts(held._replace(glu=glu), GPU, 9, 2, torch.bfloat16, mode)
        assert gates_chosen(call) == [(gpu, glu)]


def test_a_gpu_that_lacks_a_gate_keeps_the_experts_products(gpu):
    gpu.implements = with_gates(gpu.implements, ["swiglu"])
    call = Call.experts(Mixture(glu=SiTU(4.0)).pack()._held, GPU, 9, 2, torch.bfloat16, "fp8")
    assert gates_chosen(call) == [(gpu, None)] * 2
    assert 2 * planning.piece_tokens(gpu, call) * unfused_pick_bytes(96, 64) <= 1 << 29


@every_gate
def test_nvidias_gpus_apply_each_gate_in_dense_products_and_chains(gpu, glu):
    first = Gemm.dense(512, 8192, 4096, GPU, activations="unquantized", glu=glu)
    chain = Call(first, Gemm.dense(512, 4096, 4096, GPU, activations="unquantized"))
    applied = glu if gpu.name in ("hopper", "mma") else None
    assert gates_chosen(Call(first)) == [(gpu, applied)]
    assert gates_chosen(chain) == [(gpu, applied), (gpu, None)][: 1 if gpu.name == "hopper" else 2]
    assert planning.fuses(Call(first)) == bool(applied)


@every_gate
def test_the_cpu_applies_it_in_its_kernels(glu):
    layer = Mixture(glu=glu)
    assert gates_chosen(layer.described(*layer.inputs(3))[0]) == [(BACKENDS["cpu"], glu)]


class Layer(torch.nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, x, ids, weights):
        return mxfp4.moe(x, self.experts, ids, weights)


@every_gate
def test_experts_are_one_operator_that_can_be_saved(glu):
    layer = Mixture(glu=glu)
    module, inputs = Layer(layer.pack()), layer.inputs(5)
    torch.export.save(torch.export.export(module, inputs), file := io.BytesIO())
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert program.graph_module.code.count("torch.ops.mxfp4.moe") == 1
    assert torch.equal(program.module()(*inputs), module(*inputs))


@pytest.mark.thorough
def test_one_compiled_function_tells_gates_and_constants_apart():
    compiled = torch.compile(mxfp4.moe, backend="aot_eager", fullgraph=True, dynamic=True)
    linear = torch.compile(Fused.run, backend="aot_eager", fullgraph=True, dynamic=True)
    call = Fused.random(Target("cpu", "cpu"), "gate", 3, 32, 64, "unquantized")
    for glu in mxfp4.GeGLU(), mxfp4.GeGLU("tanh"), SiTU(1.0, 2.0), SiTU(2.0, 1.0):
        layer, call.glu = Mixture(glu=glu), glu
        experts, (x, *picks) = layer.pack(), layer.inputs(5)
        assert torch.equal(compiled(x, experts, *picks), mxfp4.moe(x, experts, *picks))
        assert torch.equal(linear(call), call.run())


def test_a_gate_from_a_later_release_is_refused():
    with pytest.raises(ValueError, match=r"'reglu'.*upgrade"):
        dispatched.gate_from(1.0, None, 0.0, "reglu")


@every_gate
def test_it_loads_with_weights_only(glu):
    torch.save(Mixture(glu=glu).pack(), file := io.BytesIO())
    assert b"_core.gates" not in file.getvalue()
    assert torch.load(io.BytesIO(file.getvalue()), weights_only=True)._held.glu == glu


def test_a_subclass_is_run_as_it_is_written():
    class Doubled(mxfp4.GeGLU):
        def __call__(self, gate, up):
            return 2 * super().__call__(gate, up)

    layer = Mixture(glu=Doubled())
    experts, (x, *picks) = layer.pack(), layer.inputs(5)
    layer.glu = lambda gate, up: 2 * gelu_gate(gate, up)
    assert_close(mxfp4.moe(x, experts, *picks), layer.answer(x, *picks))


@pytest.mark.parametrize(
    ("kind", "arguments", "error"),
    [
        (mxfp4.GeGLU, ["erf"], ValueError),
        (mxfp4.GeGLU, [True], ValueError),
        (SiTU, [0], ValueError),
        (SiTU, [None], TypeError),
        (SiTU, [4, -1], ValueError),
        (StepSwiGLU, [torch.inf], ValueError),
    ],
)
def test_bad_constants(kind, arguments, error):
    with pytest.raises(error, match="must be"):
        kind(*arguments)
