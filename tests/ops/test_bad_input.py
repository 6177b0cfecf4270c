import warnings

import pytest
import torch

import mxfp4
from mxfp4 import _backends
from mxfp4._backends.reference import Reference
from mxfp4._core.errors import BuildError
from mxfp4._ops import prepared
from tests.support import answer, assert_right

X = torch.ones(3, 64, dtype=torch.bfloat16)
Q = mxfp4.quantize(torch.ones(8, 64))
BIAS = torch.ones(8)
OUT = torch.empty(3, 8, dtype=torch.bfloat16)

BAD_LINEAR = [
    ({"x": X.float().numpy()}, TypeError, "x must be a torch.Tensor, not ndarray"),
    ({"x": X.double()}, TypeError, "not torch.float64; convert"),
    ({"x": X.to_sparse()}, TypeError, "dense"),
    ({"x": X[:, :32]}, ValueError, r"\(3, 32\), but a weight of shape \(8, 64\)"),
    ({"x": X[0, 0]}, ValueError, r"shape \(\)"),
    ({"x": X.to("meta")}, ValueError, "x is on meta but the weight is on cpu"),
    ({"x": X[:1].expand(2**31, 64)}, ValueError, "split it"),
    ({"x": X[:, :32].clone().requires_grad_()}, ValueError, r"needs \[..., 64\]"),
    ({"x": mxfp4.pack(Q)}, TypeError, "not PackedWeight"),
    ({"weight": X}, TypeError, "mxfp4.pack"),
    ({"weight": mxfp4.quantize(X[0])}, ValueError, r"\[N, K\], not \(64,\)"),
    ({"bias": 1.0}, TypeError, "bias must be a torch.Tensor, not float"),
    ({"bias": BIAS[:7]}, ValueError, r"\(7,\).*needs \(8,\)"),
    ({"bias": BIAS.int()}, TypeError, "torch.int32"),
    ({"bias": BIAS.to("meta")}, ValueError, "bias is on meta"),
    ({"bias": torch.nn.Parameter(BIAS[:7])}, ValueError, r"needs \(8,\)"),
    ({"activations": "bf16"}, ValueError, "'bf16'; choose from 'mxfp4', 'fp8', 'unquantized'"),
    ({"rule": "nearest"}, ValueError, "'nearest'; choose from 'even'"),
    ({"rule": ["even"]}, ValueError, "unknown rule"),
    ({"out_dtype": torch.int8}, TypeError, "torch.int8"),
    ({"out": OUT[:2]}, ValueError, r"\(2, 8\), but the result has \(3, 8\)"),
    ({"out": OUT.float()}, TypeError, "pass out_dtype=torch.float32"),
    ({"out": OUT.to("meta")}, ValueError, "out is on meta"),
    ({"out": OUT[:1].expand(3, 8)}, ValueError, "overlap"),
    ({"out": OUT.clone().requires_grad_()}, ValueError, "out requires a gradient"),
    ({"backend": "cublas"}, ValueError, "'cublas'; choose from .*'reference'"),
    ({"backend": "hopper"}, ValueError, "'hopper' cannot run on cpu.*H100"),
    ({"backend": "hopper", "x": X[:0]}, ValueError, "cannot run on cpu"),
]


@pytest.mark.parametrize(("change", "error", "message"), BAD_LINEAR, ids=[c[2] for c in BAD_LINEAR])
def test_linear(change, error, message):
    good = {"x": X, "weight": Q, "bias": BIAS}
    mxfp4.linear(**good)  # a prepared call must not let the bad one through
    for _ in range(2):
        with pytest.raises(error, match=message):
            mxfp4.linear(**good | change)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: mxfp4.quantize(X[:, :40]), ValueError, r"\(3, 40\).*multiple of 32; pad"),
        (lambda: mxfp4.quantize(X.int()), TypeError, "torch.int32"),
        (lambda: mxfp4.quantize(X, "up"), ValueError, "unknown rule 'up'"),
        (lambda: mxfp4.quantize(torch.nn.Parameter(X)), ValueError, "requires a gradient"),
        (lambda: mxfp4.pack(X), TypeError, "not Tensor"),
        (lambda: mxfp4.PackedWeight(Q.codes, Q.scales), TypeError, "mxfp4.pack"),
        (lambda: mxfp4.MXFP4Tensor(Q.codes, Q.scales.float()), TypeError, "scales must be"),
        (lambda: mxfp4.MXFP4Tensor(Q.codes, Q.scales.T), ValueError, r"\(8, 2\), not \(2, 8\)"),
        (lambda: mxfp4.MXFP4Tensor(Q.codes[:, :20], Q.scales), ValueError, "multiple of 32"),
        (lambda: mxfp4.MXFP4Tensor(Q.codes, Q.scales.to("meta")), ValueError, "one device"),
        (lambda: Q.dequantize(torch.int8), TypeError, "torch.int8"),
        (lambda: Q.to(torch.float16), TypeError, "dequantize"),
        (lambda: mxfp4.pack(Q).to(torch.float16), TypeError, "dequantize"),
    ],
)
def test_other_calls(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_autograd_notices_a_write_to_out():
    out = torch.zeros(3, 8, dtype=torch.bfloat16)
    loss = (torch.ones(3, 8, requires_grad=True) * out).sum()
    mxfp4.linear(X, Q, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


class Unbuildable(Reference):
    name = "unbuildable"

    def prepare(self, *_):
        raise BuildError("the compiler is on strike")

    quantize = prepare


@pytest.fixture
def _unbuildable_is_fastest(monkeypatch):
    monkeypatch.setattr(_backends, "BACKENDS", {"unbuildable": Unbuildable(), **_backends.BACKENDS})
    monkeypatch.setattr(_backends, "_warned", set())
    monkeypatch.setattr(prepared, "calls", {})


@pytest.mark.usefixtures("_unbuildable_is_fastest")
def test_automatic_choice_falls_back_with_one_warning():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for x in X, X[:2], mxfp4.quantize(X):
            assert_right(mxfp4.linear(x, Q), answer(x, Q))
    assert len(caught) == 1
    assert "the compiler is on strike" in str(caught[0].message)


@pytest.mark.usefixtures("_unbuildable_is_fastest")
def test_a_named_back_end_raises():
    with pytest.raises(RuntimeError, match="on strike"):
        mxfp4.linear(X, Q, backend="unbuildable")
    with pytest.raises(RuntimeError, match="on strike"):
        mxfp4.quantize(X, backend="unbuildable")
