"""Adapters that PEFT makes on a float model, which has a checkpoint's rounded weights."""

import pytest
import torch
import transformers
from vllm.lora.request import LoRARequest

import mxfp4
from mxfp4._core.experts import alternate, separate, unpack_stack

peft = pytest.importorskip("peft")  # scripts/test-vllm installs it

RANKS = {1: 8, 2: 4}  # by vLLM's id for each adapter. The base model's is 0.
_STACKED = "experts.gate_up_proj", "experts.down_proj"
_SEPARATE = "gate_proj", "up_proj", "down_proj"


class _SeparateExperts(torch.nn.ModuleList):
    """Three linear layers for each expert, as transformers 4 had them."""

    def __init__(self, stacked):
        super().__init__()
        for gate_up, down in zip(stacked.gate_up_proj, stacked.down_proj, strict=True):
            self.append(expert := torch.nn.Module())
            weights = *gate_up.chunk(2), down
            for name, weight in zip(_SEPARATE, weights, strict=True):
                expert.add_module(name, torch.nn.Linear(*weight.T.shape, bias=False))
                expert.get_submodule(name).weight.copy_(weight)

    def forward(self, x, ids, weights):
        silu = torch.nn.functional.silu
        outputs = torch.stack([e.down_proj(silu(e.gate_proj(x)) * e.up_proj(x)) for e in self], 1)
        return (outputs.take_along_dim(ids[..., None], 1) * weights[..., None]).sum(1)


def _floats(experts):
    """Only gpt-oss's have biases. They are transposed, and their gate and up rows alternate."""
    gate_up, down, interleaved, *_ = experts._held
    first, second = (
        unpack_stack(stack.packed(), experts.num_experts).dequantize(torch.float32)
        for stack in (gate_up, down)
    )
    if down.bias is None:
        return {"gate_up_proj": separate(first), "down_proj": second}
    bias = gate_up.bias if interleaved else alternate(gate_up.bias)
    biases = {"gate_up_proj_bias": bias, "down_proj_bias": down.bias}
    return {"gate_up_proj": first.mT, "down_proj": second.mT, **biases}


def _rounded_model(folder):
    quantized = mxfp4.from_pretrained(folder, dtype=torch.float32, device="cpu")
    config = transformers.AutoConfig.from_pretrained(folder)
    del config.quantization_config
    options = {"dtype": torch.float32, "experts_implementation": "eager"}
    model = transformers.AutoModelForCausalLM.from_config(config, **options).eval()
    tensors = quantized.state_dict()
    for name, layer in quantized.named_modules():
        if isinstance(layer, mxfp4.nn.Linear):
            tensors[f"{name}.weight"] = layer.weight.unpack().dequantize(torch.float32)
        elif isinstance(layer, mxfp4.nn.Experts):
            tensors |= {f"{name}.{part}": floats for part, floats in _floats(layer).items()}
    for name, parameter in model.named_parameters():
        parameter.copy_(tensors[name])
    return model.requires_grad_(False)


class Reference:
    """A checkpoint's float model under each adapter, which is saved in `parent`."""

    @torch.no_grad()
    def __init__(self, folder, parent, is_stacked=True, dense=()):
        self.folder, self.is_stacked, self.models = folder, is_stacked, {}
        self.paths = {number: parent / str(number) for number in RANKS}
        for number in 0, *RANKS:
            model = self.models[number] = _rounded_model(folder)
            if not is_stacked:
                model.config.model_type = "separate"  # or PEFT would look for stacked experts
                for layer in model.model.layers:
                    layer.mlp.experts = _SeparateExperts(layer.mlp.experts)
            if number:
                targets = *(_STACKED if is_stacked else _SEPARATE), *dense
                config = peft.LoraConfig(
                    r=RANKS[number],
                    lora_alpha=6,
                    target_modules=[name for name in targets if "." not in name],
                    target_parameters=[name for name in targets if "." in name],
                )
                adapted = peft.get_peft_model(model, config)
                torch.manual_seed(number)
                for name, parameter in adapted.named_parameters():
                    if "lora_" in name:
                        parameter.normal_(0, 0.2)
                adapted.save_pretrained(self.paths[number])

    def requests(self):
        return {
            number: LoRARequest(str(number), number, str(path), is_3d_lora_weight=self.is_stacked)
            for number, path in self.paths.items()
        }

    @torch.no_grad()
    def logits(self, number, tokens):
        return self.models[number](torch.as_tensor(tokens)[None]).logits[0]

    @torch.no_grad()
    def experts(self, numbers, x, ids, weights):
        """The first layer's output, with the adapter that `numbers` gives each token."""
        weights, ids = weights.where(ids >= 0, 0), ids.clamp(min=0).long()
        layers = (model.model.layers[0].mlp.experts for model in self.models.values())
        outputs = torch.stack([layer(x.float(), ids, weights) for layer in layers])
        return outputs[torch.as_tensor(numbers), torch.arange(len(x))]
