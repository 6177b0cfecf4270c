"""Models whose path differs from batch to batch, or whose blocks share more than a hidden state."""

import copy
import weakref

import pytest
import torch
from torch import nn

import mxfp4
from mxfp4._calibration.model import NO_GAIN
from mxfp4.nn import quantize_model
from tests.calibration.test_modules import Block, Net, batches, correlated, errors
from tests.support import ALL_MODES, relative_error


class LongOnly(Block):
    def __init__(self):
        super().__init__()
        self.long = nn.Linear(64, 64)

    def forward(self, x):
        normed = self.norm(x)
        return x + self.down(self.up(normed).tanh()) + (self.long(normed) if len(x) > 100 else 0)


class SharedWhenShort(LongOnly):
    """`up` and `long` read one tensor in a short batch, and different ones in a long one."""

    def forward(self, x):
        normed = self.norm(x)
        other = normed.flip(1) if len(x) > 100 else normed
        return x + self.down(self.up(normed).tanh()) + self.long(other)


class Twice(Block):
    def forward(self, x):
        normed = self.norm(x)
        return x + self.down((self.up(normed) + self.up(normed.flip(1))).tanh())


class Sorting(Block):
    """As a router does, it puts the rows in an order that rounding errors change."""

    def forward(self, x):
        order = (1e4 * x[:, 0]).sin().argsort()
        return x + self.down(self.up(self.norm(x)[order]).tanh())[order.argsort()]


class Routed(Block):
    """A short batch gives its layers no rows at all."""

    def forward(self, x):
        picked = torch.arange(len(x), device=x.device)[8:]
        return x.index_add(0, picked, self.down(self.up(self.norm(x)[picked]).tanh()))


class Looped(Net):
    def forward(self, x):
        x = self.first(x)
        for _ in range(3):
            x = self.blocks[0](x).flip(1)
        return self.last(self.blocks[2](self.blocks[1](x)))


class Skips(Net):
    """As in a U-Net. It keeps one of them in an attribute."""

    def forward(self, x):
        self.start = self.first(x)
        early = self.blocks[0](self.start.clone())
        return self.last(self.blocks[2](self.blocks[1](early.clone()) + early) - self.start)


class CallsParts(Net):
    def forward(self, x):
        x = self.first(x)
        for each in self.blocks:
            x = x + each.down(each.up(each.norm(x)).tanh())
        return self.last(x)


class Backwards(Net):
    """Only long batches go through the block that is registered last and runs first."""

    def forward(self, x):
        x = self.first(x)
        for each in reversed(self.blocks if len(x) > 100 else self.blocks[:2]):
            x = each(x)
        return self.last(x)


class Infers(Net):
    forward = torch.inference_mode()(Net.forward)


MODELS = {
    **{kind.__name__: (Net, kind) for kind in (LongOnly, SharedWhenShort, Twice, Sorting, Routed)},
    **{kind.__name__: (kind, Block) for kind in (Looped, Skips, CallsParts, Backwards, Infers)},
}


@pytest.mark.parametrize("name", MODELS)
def test_every_layer_gains_though_the_first_batch_is_short(name, device):
    model = MODELS[name][0](MODELS[name][1]).to(device)
    data = [x.to(device) for x in (correlated(8, 32), *batches())]
    plain, calibrated, report = errors(model, data)
    assert calibrated < 0.6 * plain
    assert sorted(report.errors) == sorted(report.quantized)
    assert not report.notes or name == "Infers"
    assert torch.is_grad_enabled()
    assert not torch.is_inference_mode_enabled()


def test_a_compiled_model_gains():
    plain, calibrated, _ = errors(torch.compile(Net(), backend="eager"), batches())
    assert calibrated < 0.6 * plain


@pytest.mark.parametrize("has_spare", [False, True])
def test_the_outputs_of_many_batches_are_never_held_at_once(has_spare):
    """A language model's logits are far larger than its hidden states."""
    outputs, counts = [], []

    class Counted(Net):
        def forward(self, x):
            counts.append(sum(each() is not None for each in outputs))
            outputs.append(weakref.ref(y := super().forward(x)))
            counts.append(sum(each() is not None for each in outputs))
            return y

    model = Counted()
    if has_spare:  # which keeps every pass going to its end
        model.spare = nn.Linear(32, 8)
    quantize_model(model, calibration=[correlated(1024, 32) for _ in range(8)], skip="last")
    assert max(counts) <= 3


def exact_net(rotation=None):
    model = Net()
    for layer in model.modules():
        if isinstance(layer, nn.Linear):
            rounded = mxfp4.quantize(layer.weight.detach(), rotation=rotation)
            layer.weight.data = rounded.dequantize(torch.float32)
    return model


@pytest.mark.parametrize("tokens", [64, 1024])
@pytest.mark.parametrize("rotation", [None, "hadamard32"])
@pytest.mark.parametrize("activations", ALL_MODES)
def test_weights_that_mxfp4_holds_are_not_spoilt(activations, rotation, tokens):
    data = correlated(tokens, 32).chunk(4)
    mode = {"activations": activations, "rotation": rotation}
    plain, calibrated, _ = errors(exact_net(rotation), data, **mode)
    assert calibrated < 1.1 * plain + 1e-6


def test_exact_layers_are_not_spoilt_beside_one_that_gains():
    model = exact_net()
    model.last = nn.Linear(64, 10)
    before = copy.deepcopy(model)
    quantize_model(model, calibration=batches())
    stored = model.blocks[2].down.weight.unpack().dequantize(torch.float32)
    assert torch.equal(stored, before.blocks[2].down.weight)
    x = correlated(512, 32)
    quantize_model(plain := copy.deepcopy(before))
    assert relative_error(model(x), before(x)) < 0.6 * relative_error(plain(x), before(x))


@pytest.mark.parametrize(
    "sample",
    [
        pytest.param(lambda: torch.ones(512, 32), id="one token"),
        pytest.param(lambda: torch.randn(512, 32) * (torch.arange(32) < 2), id="two features"),
        pytest.param(lambda: 1e-4 * torch.randn(512, 32), id="tiny"),
    ],
)
def test_a_sample_unlike_later_inputs_does_little_harm(sample):
    plain, calibrated, _ = errors(Net(), sample().chunk(2))
    assert calibrated < 1.15 * plain


def test_a_result_that_is_worse_as_a_whole_gives_way_to_nearest_rounding(monkeypatch):
    monkeypatch.setattr("mxfp4._calibration.fitting.correction", lambda _, pulls: 0.1)
    plain, calibrated, report = errors(Net(), batches())
    assert calibrated == plain
    assert list(report.notes) == [NO_GAIN]


def test_a_bad_batch_is_named_wherever_it_stands():
    with pytest.raises(ValueError, match="cannot run calibration batch 4"):
        quantize_model(Net(), calibration=[*batches(), torch.ones(9, 31)])
