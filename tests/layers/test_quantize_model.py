import copy
import gc
import sys
import weakref

import pytest
import torch
from torch import nn

import mxfp4
from mxfp4._layers import replacement
from mxfp4.nn import quantize_model


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.LayerNorm(96), nn.Linear(96, 32))


def test_layers_are_replaced_and_the_originals_freed(device):
    model, x = mlp().to(device), torch.randn(3, 64, device=device)
    options = {"activations": "unquantized", "rule": "rceil", "rotation": "hadamard32"}
    first, last = (mxfp4.nn.Linear.from_float(model[i], **options) for i in (0, 2))
    original = weakref.ref(model[0].weight)
    assert quantize_model(model, **options).quantized == ["0", "2"]
    gc.collect()
    assert original() is None
    assert torch.equal(model(x), last(model[1](first(x))))  # and with no need of no_grad()
    assert quantize_model(model).quantized == []


def test_unsuitable_layers_are_left_and_reported():
    class Doubling(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.ModuleDict(
        {
            "fine": nn.Linear(32, 8),
            "embedding": nn.Embedding(8, 32),
            "tied": nn.Linear(32, 8),
            "ragged": nn.Linear(33, 8),
            "wide": nn.Linear(32, 8).double(),
            "custom": Doubling(32, 8),
            "hooked": nn.Linear(32, 8),
            "attention": nn.MultiheadAttention(32, 2),
            "lm_head": nn.Linear(32, 8),
        }
    )
    model.tied.weight = model.embedding.weight
    model.hooked.register_forward_hook(lambda *arguments: None)
    before = dict(model.named_modules())
    report = quantize_model(model)
    reasons = {
        "tied": "tied to embedding.weight",
        "ragged": "not a multiple of 32",
        "wide": "torch.float64",
        "custom": "a forward of its own",
        "hooked": "hooks",
        "attention.out_proj": "reads its weight directly",
        "lm_head": "skip pattern",
    }
    assert (report.quantized, list(report.skipped)) == (["fine"], list(reasons))
    for name, reason in reasons.items():
        assert reason in report.skipped[name]
        assert model.get_submodule(name) is before[name]
    assert str(report).startswith("Quantised 1 of 8 layers.\n  left tied: ")


@pytest.mark.parametrize(
    ("skip", "skipped"),
    [
        ("1", ["1.up", "1.down"]),
        (["1[01].down", "0.u*"], ["0.up", "10.down", "11.down"]),
        ("down", [f"{index}.down" for index in range(12)]),
        ((), []),
    ],
)
def test_patterns_match_whole_parts_of_a_name(skip, skipped):
    model = nn.ModuleList(
        nn.ModuleDict({"up": nn.Linear(32, 1), "down": nn.Linear(32, 1)}) for _ in range(12)
    )
    assert list(quantize_model(model, skip=skip).skipped) == skipped


def test_a_pattern_that_matches_nothing_warns():
    with pytest.warns(UserWarning, match="'dwon' matches no module"):
        quantize_model(mlp(), skip="dwon")


def test_a_meta_model_takes_a_quantised_state_dict(device):
    model, x = mlp().to(device), torch.randn(3, 64, device=device)
    quantize_model(model, rotation="hadamard32")
    with torch.device("meta"):
        empty = mlp()
    quantize_model(empty, rotation="hadamard32")
    empty.load_state_dict(model.state_dict(), assign=True)
    assert torch.equal(empty(x), model(x))


@pytest.mark.parametrize("options", [{"rule": "odd"}, {"rotation": True}, {"skip": [1]}])
def test_bad_options_change_nothing(options):
    model = mlp()
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        quantize_model(model, **options)
    assert type(model[0]) is nn.Linear


def test_a_model_is_w4a16_by_default_and_a_lone_layer_w4a4(caplog):
    model, x = mlp(), torch.randn(3, 64)
    lone = mxfp4.nn.Linear.from_float(model[0])
    report = quantize_model(model)
    assert str(report) == "Quantised 2 of 2 layers.\n97% of the model's bytes were quantised."
    assert not caplog.records
    weight = model[0].weight.unpack().dequantize(torch.float32)
    torch.testing.assert_close(model[0](x), x @ weight.T + model[0].bias)
    assert lone.activations == mxfp4.nn.Linear(32, 8).activations == "mxfp4"


def test_a_lone_layer_is_pointed_to_from_float():
    with pytest.raises(TypeError, match="from_float"):
        quantize_model(nn.Linear(32, 8))


class Reader(nn.Module):
    def __init__(self, is_slow):
        super().__init__()
        self.is_slow = is_slow
        for name in "described", "multiplied", "helped", "sometimes", "trained":
            setattr(self, name, nn.Linear(32, 32))
        self.inner = nn.ModuleList([nn.ModuleDict({"deep": nn.Linear(32, 32)})])

    def helper(self, x):
        return nn.functional.linear(x, self.helped.weight)

    def forward(self, x):
        x = x.to(self.described.weight.device, self.described.weight.dtype)
        x = self.described(x[:, : self.described.weight.shape[1]]) @ self.multiplied.weight.T
        if self.is_slow:
            x = x @ self.sometimes.weight
        if self.training and x.ndim == 3:
            x = x @ self.trained.weight
        return self.helper(x) @ self.inner[0].deep.weight


@pytest.mark.parametrize("is_slow", [False, True])
def test_a_layer_whose_weight_the_model_multiplies_by_is_left(is_slow):
    model = Reader(is_slow).eval()
    report = quantize_model(model, skip=())
    left = {"multiplied", "helped", "inner.0.deep", *["sometimes"] * is_slow}
    assert report.skipped == dict.fromkeys(left, "Reader reads its weight directly")
    assert model(torch.randn(2, 40, dtype=torch.float64)).dtype == torch.float32
    assert model.half()(torch.randn(2, 40)).dtype == torch.float16


def test_a_packed_weight_that_is_used_as_a_tensor_says_what_to_do():
    weight, x = mxfp4.nn.Linear(32, 32).weight, torch.randn(32, 32)
    for use in (
        lambda: x @ weight,
        lambda: weight @ x,
        lambda: weight.T,
        lambda: nn.functional.linear(x, weight),
    ):
        with pytest.raises((AttributeError, TypeError), match="name that layer in `skip`"):
            use()


def with_every_role():
    def group(*names):
        return nn.ModuleDict({name: nn.Linear(32, 32) for name in names})

    parts = {"moe": group("gate", "experts"), "mlp": group("gate"), "vision_tower": group("fc")}
    return nn.ModuleDict(parts | dict(group("router", "classifier", "score")))


def test_routers_heads_and_towers_are_left_unless_skip_is_given():
    assert quantize_model(with_every_role()).quantized == ["moe.experts", "mlp.gate"]
    assert quantize_model(with_every_role(), skip=["lm_head"]).skipped == {}
    only_a_tower = nn.ModuleDict({"vision_model": mlp()})
    assert quantize_model(only_a_tower).skipped == {}


def test_the_share_counts_earlier_calls_and_a_small_one_warns(caplog):
    model = nn.Sequential(nn.Linear(32, 32, bias=False), nn.Linear(32, 96, bias=False))
    report = quantize_model(model, activations="fp8", skip="1")
    assert report.share == 0.25
    assert caplog.messages == [str(report).splitlines()[-1]]
    assert "Only 25%" in caplog.text
    assert quantize_model(model, activations="fp8").share == 1
    assert len(caplog.messages) == 1


@pytest.mark.parametrize(
    "change",
    [
        {"activations": "unquantized"},
        {"rule": "ceil"},
        {"rotation": "hadamard32"},
        {"calibration": [torch.ones(64, 64)]},
    ],
)
def test_a_second_call_that_could_change_nothing_is_refused(change):
    quantize_model(model := mlp(), activations="fp8")
    assert quantize_model(model, activations="fp8").quantized == []
    assert quantize_model(model, **{"activations": "fp8"} | change, skip="*").quantized == []
    with pytest.raises(ValueError, match=r"0 cannot be quantised again.*activations='fp8'"):
        quantize_model(model, **{"activations": "fp8"} | change)


def test_a_second_call_reports_the_layers_that_keep_another_mode():
    quantize_model(model := mlp(), activations="fp8", skip="2")
    report = quantize_model(model)
    assert (report.quantized, list(report.skipped)) == (["2"], ["0"])
    assert "MXFP4 already, with activations='fp8'" in report.skipped["0"]
    assert (model[0].activations, model[2].activations) == ("fp8", "unquantized")


@pytest.mark.parametrize("step", ["install", "finish", "warn_if_small"])
@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
def test_a_failure_after_calibration_leaves_the_model_as_it_was(monkeypatch, step, error):
    from tests.integrations.transformers.hugging_face import exact_model, logits

    def everything(model):
        modules = [(name, each, set(vars(each))) for name, each in model.named_modules()]
        hooks = [[*m._forward_pre_hooks, *m._load_state_dict_pre_hooks] for m in model.modules()]
        flags = [parameter.requires_grad for parameter in model.parameters()]
        return modules, hooks, flags, copy.deepcopy(model.config.to_dict())

    owner = replacement if step == "install" else sys.modules["mxfp4.nn._model"]
    original = getattr(owner, step)

    def run_and_fail(*arguments):
        original(*arguments)
        raise error

    model = exact_model("qwen2_moe")
    expected, before = logits(model), everything(model)
    monkeypatch.setattr(owner, step, run_and_fail)
    with pytest.raises(error):
        quantize_model(model, calibration=[torch.arange(256).view(4, 64) % 64])
    assert everything(model) == before
    assert torch.equal(logits(model), expected)
