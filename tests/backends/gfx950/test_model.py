"""A tiny gpt-oss, compiled ahead of time and run in the emulator."""

import copy

import pytest
import torch

import mxfp4
from mxfp4._backends import BACKENDS
from mxfp4._backends.gfx950 import build
from mxfp4._ops import planning, prepared
from mxfp4._tools.cli import main
from tests.experts import assert_close
from tests.support import TOLERANCES, assert_right

hugging_face = pytest.importorskip("tests.integrations.transformers.hugging_face")
_MOST_TOKENS = 20


@pytest.mark.parametrize(
    ("mode", "flags"),
    [
        pytest.param("unquantized", [], marks=pytest.mark.thorough),
        pytest.param("mxfp4", ["--rotation"], marks=pytest.mark.slow),
        pytest.param("fp8", [], marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_gpt_oss_needs_only_native_kernels(install, hip, monkeypatch, tmp_path, mode, flags):
    floats, folder, out = (str(tmp_path / name) for name in ("float", "mxfp4", "kernels"))
    hugging_face.exact_model("gpt_oss").bfloat16().save_pretrained(floats)
    assert main(["convert", floats, folder, "--activations", mode, *flags]) == 0
    options = "--model", folder, "--max-tokens", str(_MOST_TOKENS), "--out", out
    assert main(["compile", "--target", "gfx950", *options]) == 0
    model = mxfp4.from_pretrained(folder)
    calls = []
    for layer in model.modules():
        if isinstance(layer, mxfp4.nn.Linear):
            inputs = [torch.randn(_MOST_TOKENS, layer.in_features).bfloat16()]
        elif isinstance(layer, mxfp4.nn.Experts):
            weights, ids = torch.rand(_MOST_TOKENS, 3).bfloat16().topk(2)
            inputs = [torch.randn(_MOST_TOKENS, 64).bfloat16(), ids, weights]
        else:
            continue
        calls += [(layer, [each[:tokens] for each in inputs]) for tokens in (1, _MOST_TOKENS)]
    with monkeypatch.context() as patch:
        patch.setattr(planning, "candidates", lambda *_: [BACKENDS["reference"]])
        patch.setattr(prepared, "calls", {})
        expected = [layer(*inputs) for layer, inputs in calls]

    loaded, load = set(), build.function
    monkeypatch.setattr(build, "function", lambda k, gpu: loaded.add(k.file_name) or load(k, gpu))
    install()
    for (layer, inputs), answer in zip(calls, expected, strict=True):
        hip.launches.clear()
        result = copy.deepcopy(layer)(*inputs)
        assert any("gemm" in launch.kernel.name for launch in hip.launches)
        if isinstance(layer, mxfp4.nn.Experts):
            assert_close(result, answer.double(), mode)
        else:
            assert_right(result, answer.double(), TOLERANCES[mode])
    assert {type(layer) for layer, _ in calls} == {mxfp4.nn.Linear, mxfp4.nn.Experts}
    assert loaded <= {file.name for file in (tmp_path / "kernels").iterdir()}
