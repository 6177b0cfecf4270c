"""Random experts, and the oracle for them."""

from dataclasses import dataclass, field

import torch

import mxfp4
from mxfp4._backends.call import Call
from mxfp4._core.gates import SiTU, StepSwiGLU
from mxfp4._core.rotation import rotate
from tests.support import answer

GPT_OSS = mxfp4.SwiGLU(alpha=1.702, limit=7.0, up_offset=1.0)
# Every other kind that kernels can be told of, with bounds that a `Mixture`'s sums reach.
OTHER_GATES = mxfp4.GeGLU(), mxfp4.GeGLU("tanh"), SiTU(4.0, 2.5), SiTU(1.5), StepSwiGLU(2.0)
# Against a float64 loop that keeps everything between the products, and quantises likewise.
CONTRACT = {"unquantized": 6e-3, "fp8": 0.03, "mxfp4": 0.08, "int8": 0.012}


def gelu_gate(gate, up):
    return torch.nn.functional.gelu(gate) * up


def swiglu(glu, gate, up):
    """By the definition, sharing no code with the library."""
    limit = torch.tensor(glu.limit or torch.inf).to(gate)
    gate, up = torch.minimum(gate, limit), torch.maximum(torch.minimum(up, limit), -limit)
    return gate / (1 + (-glu.alpha * gate).exp()) * (up + glu.up_offset)


def by_definition(glu, gate, up):
    """The same for any gate, in forms that keep their relative accuracy for negative gates."""
    match glu:
        case mxfp4.SwiGLU():
            return swiglu(glu, gate, up)
        case mxfp4.GeGLU("none"):
            return gate * (-gate / 2**0.5).erfc() / 2 * up
        case mxfp4.GeGLU("tanh"):
            return gate * ((8 / torch.pi) ** 0.5 * (gate + 0.044715 * gate**3)).sigmoid() * up
        case SiTU(gate_cap, up_cap):
            up = up_cap * (up / up_cap).tanh() if up_cap else up
            return gate_cap * (gate / gate_cap).tanh() / (1 + (-gate).exp()) * up
        case StepSwiGLU(limit):
            return (gate / (1 + (-gate).exp())).clamp(max=limit) * up.clamp(-limit, limit)
    return glu(gate, up)


def gated_by_experts(target, glu, gate, up):
    """The gate of float32 [E, I], as E experts give it whose sums are only their biases."""
    count, width = gate.shape
    floats = torch.zeros(count, 2 * width, width), torch.eye(width).repeat(count, 1, 1)
    weights = (mxfp4.quantize(w, backend="reference").to(target.device) for w in floats)
    experts = mxfp4.pack_experts(*weights, torch.cat((gate, up), 1).to(target.device), glu=glu)
    x = torch.zeros(count, width, device=target.device)
    ids = torch.arange(count, device=target.device)[:, None]
    return mxfp4.moe(x, experts, ids, x[:, :1] + 1, backend=target.backend).double().cpu()


def gated_by_linear(target, glu, gate, up):
    """The same from a dense product, whose bfloat16 input every kernel with a gate takes."""
    bias = torch.cat((gate, up)).flatten().to(target.device)
    weight = mxfp4.quantize(torch.zeros(len(bias), 32), backend="reference").to(target.device)
    x = torch.zeros(1, 32, dtype=torch.bfloat16, device=target.device)
    options = {"activations": "unquantized", "out_dtype": torch.float32, "backend": target.backend}
    return (
        mxfp4.linear(x, mxfp4.pack(weight), bias, glu=glu, **options).view_as(gate).double().cpu()
    )


@dataclass
class Mixture:
    """Each product's outputs have a deviation of about 3, so that gpt-oss's limit matters."""

    count: int = 4
    hidden: int = 96
    intermediate: int = 64
    bias: torch.dtype | None = None
    interleaved: bool = False
    glu: object = field(default_factory=mxfp4.SwiGLU)
    rotation: str | None = None
    device: str = "cpu"

    def __post_init__(self):
        shapes = (2 * self.intermediate, self.hidden), (self.hidden, self.intermediate)
        floats = (3 * torch.randn(self.count, n, k) / k**0.5 for n, k in shapes)
        self.weights = [mxfp4.quantize(w, rotation=self.rotation).to(self.device) for w in floats]
        self.biases = [
            self.bias and torch.randn(self.count, n).to(self.device, self.bias) for n, _ in shapes
        ]

    def pack(self):
        return mxfp4.pack_experts(*self.weights, *self.biases, self.interleaved, self.glu)

    def inputs(self, tokens, top_k=2, dtype=torch.bfloat16):
        x = torch.randn(tokens, self.hidden).to(dtype)
        ids = torch.rand(tokens, max(self.count, top_k)).argsort()[:, :top_k] % self.count
        weights = torch.rand(tokens, top_k) + 0.25
        return x.to(self.device), ids.to(self.device), weights.to(self.device)

    def described(self, x, ids, weights, activations="unquantized"):
        """The call, and its operands as a back end's `Run` takes them."""
        held = self.pack()._held
        options = x.device, *ids.shape, x.dtype, activations, "even", ids.dtype
        call = Call.experts(held, *options, routing_dtype=weights.dtype)
        inputs = (tensor.contiguous() for tensor in (x, ids, weights))
        return call, (*inputs, *held.gate_up.tensors, *held.down.tensors)

    def _product(self, index, expert, x, activations, rule):
        stack, bias = self.weights[index], self.biases[index]
        weight = mxfp4.MXFP4Tensor(stack.codes[expert], stack.scales[expert])
        if self.rotation or activations == "mxfp4":
            x = x.float() if x.dtype == torch.float64 else x
        x = rotate(x) if self.rotation else x
        return answer(x, weight, None if bias is None else bias[expert], activations, rule)

    def in_float64(self, x, weights, first_bias, second_bias, ids):
        """The float layer with these weights, which autograd can follow."""
        gate_up, down = (stack.dequantize(torch.float64) for stack in self.weights)
        safe = ids.clamp(0, self.count - 1)
        both = torch.einsum("th,tknh->tkn", x, gate_up[safe]) + first_bias[safe]
        halves = (both[..., 0::2], both[..., 1::2]) if self.interleaved else both.chunk(2, -1)
        outputs = torch.einsum("tki,tkhi->tkh", self.glu(*halves), down[safe]) + second_bias[safe]
        return (outputs * (weights * (safe == ids))[..., None]).sum(1)

    def answer(self, x, ids, weights, activations="unquantized", rule="even", rounds=True):
        """The float64 loop. If it `rounds`, the gate's output takes x's type, as in the library."""
        out = torch.zeros_like(x, dtype=torch.float64)
        for expert in range(self.count):
            tokens, places = (ids == expert).nonzero(as_tuple=True)
            if not len(tokens):
                continue
            both = self._product(0, expert, x[tokens], activations, rule)
            halves = (both[:, 0::2], both[:, 1::2]) if self.interleaved else both.chunk(2, 1)
            gated = by_definition(self.glu, *halves)
            y = self._product(1, expert, gated.to(x.dtype) if rounds else gated, activations, rule)
            out.index_add_(0, tokens, y * weights[tokens, places, None].double())
        return out


def assert_close(result, expected, activations="unquantized"):
    """Each token on its own, so that no misrouted one can hide.

    A sum on the edge of a rounding between the products may go either way, which moves a quantised
    value by a whole step. The limits leave room for that, and half the tokens must do without.
    """
    assert result.shape == expected.shape
    rounding = torch.finfo(result.dtype).eps / 2 * expected.abs()
    excess = ((result.double() - expected).abs() - rounding).clamp(min=0).norm(dim=-1)
    errors = (excess / expected.norm(dim=-1)).where(excess != 0, 0).flatten()
    assert errors.max() <= CONTRACT[activations]
    assert errors.median() <= (1e-3 if activations == "fp8" else 1e-4)
