"""Files that release 0.1.0 wrote open, and give the answers that it gave."""

import contextlib
import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import mxfp4

FOLDER = Path(__file__).parent.parent / "data" / "release-0.1.0"
ANSWERS = load_file(FOLDER / "answers.safetensors")
X, TOKENS = ANSWERS["x"], torch.arange(8)[None]
OPTIONS = {
    "plain": {"activations": "mxfp4"},
    "rotated": {"activations": "unquantized", "rule": "rceil", "rotation": "hadamard32"},
}
each_mode = pytest.mark.parametrize("mode", OPTIONS)


def unpickled(name):
    return torch.load(FOLDER / name, weights_only=False)


def assert_answers(name, result):
    """Another CPU may sum in another order."""
    torch.testing.assert_close(result, ANSWERS[name], rtol=0, atol=1e-5)


def test_every_file_has_a_test():
    kinds = "converted-{}", "module-{}.pt", "program-{}.pt2", "state-{}.pt"
    tested = {kind.format(mode) for kind in kinds for mode in OPTIONS}
    tested |= {"objects.pt", "shards.pt", "transformers-models.pt", "transformers-states.pt"}
    others = {"answers.safetensors", "write.py", "write_states.py"}
    assert {path.name for path in FOLDER.iterdir()} == tested | others


@each_mode
def test_a_whole_module(mode):
    assert_answers(f"mlp-{mode}", unpickled(f"module-{mode}.pt")(X))
    with torch.serialization.safe_globals([nn.Sequential, nn.ReLU, mxfp4.nn.Linear]):
        model = torch.load(FOLDER / f"module-{mode}.pt", weights_only=True)
    assert_answers(f"mlp-{mode}", model(X))


@each_mode
def test_a_state_dict(mode):
    model = nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 8))
    mxfp4.nn.quantize_model(model, **OPTIONS[mode])
    model.load_state_dict(torch.load(FOLDER / f"state-{mode}.pt", weights_only=True))
    assert_answers(f"mlp-{mode}", model(X))


@each_mode
@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 exported it")
def test_an_exported_program(mode):
    assert_answers(f"mlp-{mode}", torch.export.load(FOLDER / f"program-{mode}.pt2").module()(X))


@each_mode
def test_a_checkpoint(mode):
    pytest.importorskip("transformers")
    model = mxfp4.from_pretrained(FOLDER / f"converted-{mode}")
    assert_answers(f"converted-{mode}", model(TOKENS)[0])


def test_functions_and_other_objects():
    pytest.importorskip("gguf")
    pytest.importorskip("transformers")
    objects = unpickled("objects.pt")
    assert objects["functions"] == [mxfp4.quantize, mxfp4.pack, mxfp4.load, mxfp4.nn.quantize_model]
    assert_answers("product", objects["product"](X))
    assert str(objects["report"]) == "Quantised 2 of 2 layers."
    assert vars(objects["config"]) == vars(mxfp4.nn.TransformersConfig(**OPTIONS["rotated"]))
    styles = [type(style) for style in objects["styles"].values()]
    assert styles == [mxfp4.nn.ColwiseParallel, mxfp4.nn.RowwiseParallel]
    assert torch.equal(objects["gguf"]["packed"].dequantize(), ANSWERS["gguf"])
    assert torch.equal(objects["gguf"]["floats"], X)


def test_whole_transformers_models():
    pytest.importorskip("transformers", minversion="5.27")  # its own classes are in the pickle
    models = unpickled("transformers-models.pt")
    assert list(models) == ["quantize_model", "from_pretrained", "TransformersConfig"]
    for name, model in models.items():
        assert_answers(name, model(TOKENS)[0])


@pytest.mark.parametrize(
    "name", ["GPT2LMHeadModel", "Qwen2MoeForCausalLM", "BertForSequenceClassification"]
)
def test_a_state_dict_decides_the_form_of_layers_that_are_now_chosen_otherwise(tmp_path, name):
    kind = getattr(pytest.importorskip("transformers"), name)
    settings, released, answer = torch.load(FOLDER / "transformers-states.pt")[name]
    model = kind(kind.config_class(**settings)).eval()
    mxfp4.nn.quantize_model(model, activations="unquantized", rotation="hadamard32")
    model = copy.deepcopy(model)
    todays, todays_answer = copy.deepcopy(model.state_dict()), model(TOKENS)[0]
    assert todays.keys() != released.keys()
    with contextlib.suppress(RuntimeError):  # a part of a layer is not enough to change its form
        model.load_state_dict(
            {k: v for k, v in released.items() if k.endswith("c_fc.weight")}, False
        )
    assert model.state_dict().keys() == todays.keys()
    for state, expected in (released, answer), (todays, todays_answer):
        model.load_state_dict(state)
        assert model.state_dict().keys() == state.keys()
        torch.testing.assert_close(model(TOKENS)[0], expected, rtol=0, atol=1e-5)
        model.save_pretrained(tmp_path)
        is_packed = any(key.endswith("weight_packed") for key in state)
        reloaded = (mxfp4 if is_packed else kind).from_pretrained(tmp_path)
        torch.testing.assert_close(reloaded(TOKENS)[0], expected, rtol=0, atol=1e-5)


RUNS_THE_SHARDS = """
import sys, torch, torch.distributed as dist
from safetensors.torch import load_file

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
model, answers = torch.load("shards.pt", weights_only=False), load_file("answers.safetensors")
torch.testing.assert_close(model(answers["x"]), answers["shards"], rtol=0, atol=1e-5)
assert "transformers" not in sys.modules
dist.destroy_process_group()
"""


@pytest.mark.skipif(torch.__version__ < "2.13", reason="it holds torch 2.13's device mesh")
def test_sharded_layers_in_a_process_that_has_not_imported_mxfp4():
    subprocess.run([sys.executable, "-c", RUNS_THE_SHARDS], cwd=FOLDER, check=True)
