"""One config means the same to `load`, to transformers' loader, and to a loader that fuses layers.

vLLM asks the reader about each layer before it sees any tensor, as `fused` does here.
"""

import itertools

import pytest
import torch

import mxfp4
from mxfp4._checkpoints.recipes import NotOurs, reader_for
from mxfp4._checkpoints.targets import Site, Targets
from tests.checkpoints.samples import DOWN, PRODUCERS, UP, copy_of, edited_quantization
from tests.integrations.transformers.hugging_face import exact_model, settings
from tests.integrations.transformers.test_expert_checkpoints import (
    EXPERTS,
    experts_of,
    stored_by_hand,
)

match = pytest.importorskip("compressed_tensors.utils.match")

MLP = "model.layers.0.mlp"
GATE = f"{MLP}.gate_proj"
SITES = Site(f"{MLP}.gate_up_proj", [GATE, UP]), Site(DOWN, [DOWN])
EXPERT_PARTS = [f"{EXPERTS}.{e}.{name}_proj" for e in range(3) for name in ("gate", "up", "down")]


def fused(config, site):
    recipe = reader_for(config).recipe(site)
    return recipe if isinstance(recipe, NotOurs) else (*recipe.scheme[:2], recipe.rotation)


def rotating(targets, ignore=()):
    use = {"targets": targets, "ignore": [*ignore], "location": "input"}
    return {"config_groups": {"R": {"type": "hadamard", "head_dim": 32, "apply": [use]}}}


def assert_routes_agree(folder, config, expected):
    """`expected` has the mode and rotation of the gate and up layers, and then of the down one."""
    model, tensors = settings(mxfp4.from_pretrained(folder)), mxfp4.load(folder)
    for site, (mode, rotation) in zip(SITES, expected, strict=True):
        assert fused(config, site) == (mode, "even", rotation)
        for part in site.parts:
            assert model[part] == (mode, "even", rotation)
            assert tensors[f"{part}.weight"].rotation == rotation


def test_a_target_applies_wherever_compressed_tensors_says_so():
    targets = DOWN, "down_proj", "re:.*down", "re:down", r"re:model\.layers\.0$", "re:model"
    targets += "Linear", "Module", "Embedding", "object", "*proj"
    modules = torch.nn.Linear(1, 1), torch.nn.Embedding(1, 1)
    for target, name, module in itertools.product(targets, (UP, DOWN), modules):
        ours = Targets.of([target]).cover(Site(name, [name], module=module))
        assert ours == [match.is_match(name, module, target)], (target, name, module)


@pytest.mark.parametrize(
    ("w4a4", "w4a16", "modes"),
    [
        (["Linear"], [DOWN], ("mxfp4", "unquantized")),
        (["Linear", DOWN], ["re:.*mlp"], ("unquantized", "mxfp4")),
        (["re:.*proj$"], ["re:.*down_proj$"], ("mxfp4", "unquantized")),
        (["Linear"], ["Linear"], ("unquantized", "unquantized")),
    ],
)
def test_the_precedence_of_groups(tmp_path, w4a4, w4a16, modes):
    with edited_quantization(folder := copy_of("compressed-tensors", tmp_path)) as config:
        (group,) = config["config_groups"].values()
        second = group | {"targets": w4a16, "input_activations": None}
        config["config_groups"] = {"a": group | {"targets": w4a4}, "b": second}
    assert_routes_agree(folder, config, [(mode, None) for mode in modes])


@pytest.mark.parametrize(
    ("names", "modes"),
    [
        (["*down_proj", "*mlp*"], ("mxfp4", "unquantized")),
        (["*mlp*", "*down_proj"], ("unquantized", "unquantized")),
        (["*mlp*", DOWN], ("unquantized", "mxfp4")),
    ],
)
def test_quark_takes_an_exact_name_and_then_the_first_pattern(tmp_path, names, modes):
    with edited_quantization(folder := copy_of("quark", tmp_path)) as config:
        w4a4 = config["global_quant_config"]
        config["layer_quant_config"] = {names[0]: w4a4 | {"input_tensors": None}, names[1]: w4a4}
    assert_routes_agree(folder, config, [(mode, None) for mode in modes])


@pytest.mark.parametrize(
    ("targets", "ignore", "rotations"),
    [
        (["Linear"], ["lm_head", DOWN], ("hadamard32", None)),
        (["re:.*proj$"], ["re:.*(gate|up)_"], (None, "hadamard32")),
        ([DOWN], [], (None, "hadamard32")),
        (["re:.*proj$"], ["Module"], (None, None)),
    ],
)
def test_which_layers_are_rotated(tmp_path, targets, ignore, rotations):
    with edited_quantization(folder := copy_of("compressed-tensors", tmp_path)) as config:
        config["transform_config"] = rotating(targets, ignore)
    assert_routes_agree(folder, config, [("mxfp4", rotation) for rotation in rotations])


@pytest.mark.parametrize("target", [EXPERTS, r"re:.*experts\.\d"])
def test_experts_are_named_as_a_whole_or_one_by_one(tmp_path, target):
    folder = stored_by_hand(exact_model("qwen3_moe"), tmp_path, "compressed-tensors", "each apart")
    with edited_quantization(folder) as config:
        groups = config["config_groups"]
        groups["other"] = groups["group_0"] | {"targets": [target], "input_activations": None}
        config["transform_config"] = rotating([target])
    layer, expected = (
        experts_of(mxfp4.from_pretrained(folder)),
        ("unquantized", "even", "hadamard32"),
    )
    assert (layer.activations, layer.rule, layer.down.weight.rotation) == expected
    assert fused(config, Site(EXPERTS, EXPERT_PARTS, True)) == expected
    assert {mxfp4.load(folder)[f"{part}.weight"].rotation for part in EXPERT_PARTS} == {
        "hadamard32"
    }


@pytest.mark.parametrize(
    ("producer", "target"),
    [*itertools.product(PRODUCERS, [DOWN, "re:.*down"]), ("quark", "*down*")],
)
def test_no_route_runs_a_layer_that_the_config_leaves_in_float_as_mxfp4(tmp_path, producer, target):
    with edited_quantization(folder := copy_of(producer, tmp_path)) as config:
        config["exclude" if producer == "quark" else "ignore"] += [target]
    assert [fused(config, site) for site in SITES] == [("mxfp4", "even", None), NotOurs.FLOATS]
    with pytest.raises(ValueError, match=f"'{DOWN}' is stored in MXFP4, but the config leaves it"):
        mxfp4.from_pretrained(folder)
