"""Times batch-1 decoding of a random model in bf16 and in each MXFP4 mode.

On a GPU each token is one replay of a CUDA graph. The embedding and the head stay in bf16.

In a Llama, as in a server, the query, key and value projections are one layer, and so are the gate
and up projections. Only the linear layers differ between the modes.

A gpt-oss is written to disk in its published layout, and loaded from there. In bf16, transformers
dequantises it and runs its experts as torch's grouped product. That needs the `transformers` extra.

With --model, a real model reads a prompt and then decodes, in transformers' own `generate`.
"""

import argparse
import copy
import gc
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, astuple, dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu

import mxfp4

MODES: dict[str, dict[str, Any] | None] = {
    "bf16": None,
    "W4A16": {"activations": "unquantized"},
    "W4A4": {"activations": "mxfp4"},
    "W4A4, rotated": {"activations": "mxfp4", "rotation": "hadamard32"},
}
# For a gpt-oss, these say what becomes of the attention. Its experts are W4A16, but for "bf16".
GPT_OSS_MODES: dict[str, dict[str, Any] | None] = {
    "bf16": None,
    "as published": {"skip": "*"},
    "W4A16": {"activations": "unquantized"},
}
ROUNDS = 5
NEW_TOKENS = 32  # of a real model
ROPE_BASE = 500_000
# Two right answers in bf16 differ by less than one rounding.
LARGEST_LAYER_ERROR = 2**-8
# Experts round twice, and the first can flip.
LARGEST_EXPERTS_ERROR = 2**-7


@dataclass(frozen=True)
class Shape:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    vocabulary: int
    context: int  # the cache's length. Random keys and values stand for a prompt of half that
    new_tokens: int
    head_size: int
    experts: int = 0  # with any, it is a gpt-oss


SHAPES = {
    "llama-3-8b": Shape(32, 4096, 14336, 32, 8, 128256, context=1024, new_tokens=64, head_size=128),
    "tiny": Shape(2, 128, 256, 4, 2, 64, context=16, new_tokens=4, head_size=32),
    "gpt-oss-20b": Shape(24, 2880, 2880, 64, 8, 201088, 1024, 64, head_size=64, experts=32),
    "tiny-gpt-oss": Shape(2, 64, 96, 4, 2, 64, 16, 4, head_size=32, experts=6),
}


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape, hidden = shape, shape.hidden
        self.attention_norm, self.mlp_norm = nn.RMSNorm(hidden, 1e-5), nn.RMSNorm(hidden, 1e-5)
        self.qkv = nn.Linear(hidden, hidden + 2 * shape.kv_heads * shape.head_size, bias=False)
        self.out = nn.Linear(hidden, hidden, bias=False)
        self.gate_up = nn.Linear(hidden, 2 * shape.intermediate, bias=False)
        self.down = nn.Linear(shape.intermediate, hidden, bias=False)

    def forward(
        self, x: Tensor, cache: Tensor, position: Tensor, cos: Tensor, sin: Tensor, mask: Tensor
    ) -> Tensor:
        heads, kv_heads, size = self.shape.heads, self.shape.kv_heads, self.shape.head_size
        qk, v = self.qkv(self.attention_norm(x)).view(-1, 1, size).split(heads + kv_heads)
        q, k = torch.addcmul(qk * cos, qk.roll(size // 2, -1), sin).split(heads)
        keys, values = cache[0].index_copy_(1, position, k), cache[1].index_copy_(1, position, v)
        scores = torch.baddbmm(mask, q.view(kv_heads, -1, size), keys.mT, alpha=size**-0.5)
        x = x + self.out((scores.softmax(-1) @ values).view(1, -1))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(silu(gate) * up)


class Llama(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.hidden)
        self.blocks = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        self.norm = nn.RMSNorm(shape.hidden, 1e-5)
        self.lm_head = nn.Linear(shape.hidden, shape.vocabulary, bias=False)


class Decoder:
    """Greedy decoding. All its state is on the device, so that a step can be captured."""

    def __init__(self, model: Any, shape: Shape, device: torch.device) -> None:
        self.model, self.shape = model, shape
        self.slots = torch.arange(shape.context, device=device)
        self.tokens, self.position = torch.zeros_like(self.slots), self.slots.new_zeros(1)
        sizes = shape.layers, 2, shape.kv_heads, shape.context, shape.head_size
        self.caches = torch.randn(sizes, dtype=torch.bfloat16, device=device)
        cos, sin = self.angles()
        self.cos, self.sin = cos.repeat(1, 2).bfloat16(), torch.cat((-sin, sin), -1).bfloat16()
        self.restart()

    def angles(self) -> tuple[Tensor, Tensor]:
        """The cosines and sines of the rotary embedding, [context, head_size / 2]."""
        size = self.shape.head_size
        exponents = torch.arange(0, size, 2, device=self.slots.device) / size
        angles = self.slots[:, None] * ROPE_BASE**-exponents
        return angles.cos(), angles.sin()

    def restart(self) -> None:
        self.tokens.zero_()
        self.position.fill_(self.shape.context // 2)

    def predict(self, token: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        x = self.model.embedding(token)
        for block, cache in zip(self.model.blocks, self.caches, strict=True):
            x = block(x, cache, self.position, cos, sin, mask)
        return self.model.lm_head(self.model.norm(x))

    def step(self) -> None:
        position = self.position
        cos, sin = self.cos[position], self.sin[position]
        mask = torch.where(self.slots <= position, 0, -torch.inf).bfloat16()
        self.logits = self.predict(self.tokens[position], cos, sin, mask)
        position += 1
        self.tokens.index_copy_(0, position, self.logits.argmax(-1))

    def generate(self, step: Callable[[], None], count: int) -> list[int]:
        self.restart()
        for _ in range(count):
            step()
        return self.tokens.tolist()  # which waits for the device


def normalised(x: Tensor, norm: Any) -> Tensor:
    """In one kernel, where transformers' module takes several."""
    return rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.variance_epsilon)


class GptOssDecoder(Decoder):
    """Runs the layers of transformers' model, with a cache that a graph can capture."""

    def angles(self) -> tuple[Tensor, Tensor]:
        cos, sin = self.model.model.rotary_emb(self.slots.float(), self.slots[None])
        return cos[0], sin[0]

    def attend(
        self, layer: Any, x: Tensor, cache: Tensor, cos: Tensor, sin: Tensor, mask: Tensor
    ) -> Tensor:
        heads, kv_heads, size = self.shape.heads, self.shape.kv_heads, self.shape.head_size
        qk = torch.cat((layer.q_proj(x), layer.k_proj(x)), -1).view(-1, 1, size)
        q, k = torch.addcmul(qk * cos, qk.roll(size // 2, -1), sin).split(heads)
        keys = cache[0].index_copy_(1, self.position, k)
        values = cache[1].index_copy_(1, self.position, layer.v_proj(x).view(-1, 1, size))
        scores = torch.baddbmm(mask, q.view(kv_heads, -1, size), keys.mT, alpha=size**-0.5)
        shares = torch.cat((scores, layer.sinks.view(kv_heads, -1, 1)), -1).softmax(-1)
        return layer.o_proj((shares[..., :-1] @ values).view(1, -1))

    def predict(self, token: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        body = self.model.model
        is_near = self.slots > self.position - body.config.sliding_window
        windowed, x = mask.where(is_near, -torch.inf), body.embed_tokens(token)
        for block, cache in zip(body.layers, self.caches, strict=True):
            own = windowed if block.self_attn.sliding_window else mask
            inputs = normalised(x, block.input_layernorm)
            x = x + self.attend(block.self_attn, inputs, cache, cos, sin, own)
            x = x + block.mlp(normalised(x, block.post_attention_layernorm)[None])[0][0]
        return self.model.lm_head(normalised(x, body.norm))


def write_gpt_oss(folder: Path, shape: Shape, device: torch.device) -> None:
    """A random checkpoint in the published layout, with a shard for each layer."""
    import transformers

    config = transformers.GptOssConfig(
        num_hidden_layers=shape.layers,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        head_dim=shape.head_size,
        vocab_size=shape.vocabulary,
        num_local_experts=shape.experts,
        sliding_window=shape.context // 8,
    )
    with torch.device("meta"):
        empty = transformers.GptOssForCausalLM(config).state_dict()
    config.quantization_config = {"quant_method": "mxfp4"}
    config.save_pretrained(folder)
    torch.manual_seed(0)
    index = {}
    for shard, names in groupby(empty, lambda name: "".join(name.split(".")[:3])):
        tensors = {}
        for name in names:
            values = torch.empty_like(empty[name], dtype=torch.bfloat16, device=device)
            values.fill_(1) if "norm" in name else values.normal_(0, 0.02)
            if values.ndim == 3:
                weight = mxfp4.quantize(values.mT.contiguous())
                tensors[f"{name}_blocks"] = weight.codes.unflatten(-1, (-1, 16)).cpu()
                tensors[f"{name}_scales"] = weight.scales.cpu()
            else:
                tensors[name] = values.cpu()
        save_file(tensors, folder / f"{shard}.safetensors", {"format": "pt"})
        index |= dict.fromkeys(tensors, f"{shard}.safetensors")
    document = {"metadata": {}, "weight_map": index}
    (folder / "model.safetensors.index.json").write_text(json.dumps(document))


def load_gpt_oss(folder: Path, options: dict[str, Any] | None, device: torch.device) -> Any:
    import transformers

    if options is None:
        return transformers.GptOssForCausalLM.from_pretrained(
            folder,
            quantization_config=transformers.Mxfp4Config(dequantize=True),
            dtype=torch.bfloat16,
            device_map=device,
            experts_implementation="grouped_mm",
            use_kernels=False,
        )
    model = mxfp4.from_pretrained(folder, device=device, dtype=torch.bfloat16)
    mxfp4.nn.quantize_model(model, **options)
    check_layers(model.model.layers[0].self_attn)
    check_experts(model.model.layers[0].mlp.experts, mxfp4.load(folder), device)
    return model


def check_experts(layer: Any, stored: Mapping[str, Any], device: torch.device) -> None:
    """Against the first layer's tensors in the checkpoint, multiplied on the CPU."""
    names = "gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias"
    tensors = (stored[f"model.layers.0.mlp.experts.{name}"] for name in names)
    experts = mxfp4.pack_experts(*tensors, interleaved=True, glu=mxfp4.SwiGLU(1.702, 7, 1))
    x, ids = torch.randn(1, layer.hidden_size).bfloat16(), torch.tensor([[4, 0, 3, 1]])
    weights = torch.rand(ids.shape).bfloat16()
    expected = mxfp4.moe(x, experts, ids, weights, backend="reference")
    check(
        "experts",
        layer(*(t.to(device) for t in (x, ids, weights))),
        expected,
        LARGEST_EXPERTS_ERROR,
    )


def check(name: str, actual: Tensor, expected: Tensor, largest_error: float) -> None:
    expected = expected.float().cpu()
    if not (error := (actual.cpu() - expected).norm() / expected.norm()) <= largest_error:
        raise SystemExit(f"{name} is wrong: its relative error is {error:.2g}")


def random_model(shape: Shape, device: torch.device) -> Llama:
    torch.manual_seed(0)
    with torch.device("meta"):
        model = Llama(shape).bfloat16()
    for parameter in model.to_empty(device=device).requires_grad_(False).parameters():
        parameter.normal_(0, 0.02) if parameter.ndim == 2 else parameter.fill_(1)
    return model


def check_layers(block: nn.Module) -> None:
    for name, layer in block.named_children():
        if isinstance(layer, mxfp4.nn.Linear):
            x = torch.randn(1, layer.in_features, dtype=torch.bfloat16, device=layer.weight.device)
            options = {"activations": layer.activations, "out_dtype": torch.float32}
            expected = mxfp4.linear(x, layer.weight, layer.bias, backend="reference", **options)
            check(name, layer(x), expected, LARGEST_LAYER_ERROR)


def captured(decoder: Decoder) -> Callable[[], None]:
    """A step as a CUDA graph, checked against eager steps."""
    expected = decoder.generate(decoder.step, 4)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        decoder.step()
    if decoder.generate(graph.replay, 4) != expected:
        raise SystemExit("the graph chooses other tokens than eager calls do")
    return graph.replay


@dataclass(frozen=True)
class Result:
    ms_per_token: float
    weight_bytes: int
    peak_gpu_bytes: int | None  # while loading and decoding


@torch.no_grad()
def measure(
    shape: Shape, options: dict[str, Any] | None, device: torch.device, folder: Path
) -> Result:
    gc.collect()  # of the last mode's model
    if device.type == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    model = load_gpt_oss(folder, options, device) if shape.experts else random_model(shape, device)
    if options is not None and not shape.experts:
        mxfp4.nn.quantize_model(model, **options)
        check_layers(model.blocks[0])
    decoder = (GptOssDecoder if shape.experts else Decoder)(model, shape, device)
    step = captured(decoder) if device.type == "cuda" else decoder.step
    times = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        decoder.generate(step, shape.new_tokens)
        times.append((time.perf_counter() - start) * 1e3 / shape.new_tokens)
    if not decoder.logits.isfinite().all():
        raise SystemExit("the logits are not finite")
    tensors = *model.parameters(), *model.buffers()
    weight_bytes = sum(tensor.untyped_storage().nbytes() for tensor in tensors)
    peak = torch.cuda.max_memory_allocated() if device.type == "cuda" else None
    return Result(statistics.median(times), weight_bytes, peak)


def report_random_model(shape: Shape, device: torch.device) -> dict[str, Result]:
    print("| Mode | ms a token | Speed-up | Weights, GB | Share of bf16's | GPU's peak, GB |")
    print("|---|---|---|---|---|---|")
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        if shape.experts:
            write_gpt_oss(Path(folder), shape, device)
        for mode, settings in (GPT_OSS_MODES if shape.experts else MODES).items():
            result = results[mode] = measure(shape, settings, device, Path(folder))
            baseline, peak = results["bf16"], result.peak_gpu_bytes
            print(
                f"| {mode} | {result.ms_per_token:.2f} "
                f"| {baseline.ms_per_token / result.ms_per_token:.2f} "
                f"| {result.weight_bytes / 1e9:.3g} "
                f"| {result.weight_bytes / baseline.weight_bytes:.1%} "
                f"| {f'{peak / 1e9:.3g}' if peak else ''} |",
                flush=True,
            )
    return results


@dataclass(frozen=True)
class Phases:
    prompt_ms: float
    ms_per_token: float


def time_phases(model: Any, prompt: Tensor, new_tokens: int) -> Phases:
    ends = [time.perf_counter()]

    def clock(tokens: Tensor, logits: Tensor) -> Tensor:
        if logits.isnan().any():  # which waits for the device
            raise SystemExit("the logits hold NaN")
        ends.append(time.perf_counter())
        return logits

    lengths = dict.fromkeys(("min_new_tokens", "max_new_tokens"), 1 + new_tokens)
    mask = torch.ones_like(prompt)
    model.generate(
        prompt, attention_mask=mask, do_sample=False, logits_processor=[clock], **lengths
    )
    return Phases((ends[1] - ends[0]) * 1e3, (ends[-1] - ends[1]) * 1e3 / new_tokens)


@torch.no_grad()
def report_real_model(name: str, prompt_tokens: int, device: torch.device) -> dict[str, Phases]:
    import transformers

    original: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    models = {mode: copy.deepcopy(original).to(device) for mode in MODES}
    for mode, settings in MODES.items():
        if settings is not None:
            mxfp4.nn.quantize_model(models[mode], **settings)
            for module in models[mode].modules():
                check_layers(module)
    torch.manual_seed(0)
    prompt = torch.randint(original.get_input_embeddings().num_embeddings, (1, prompt_tokens))
    # The modes take turns, so that a change in the machine's speed meets them all.
    rounds = [
        {mode: time_phases(model, prompt.to(device), NEW_TOKENS) for mode, model in models.items()}
        for _ in range(ROUNDS)
    ]
    print(f"| Mode | {prompt_tokens}-token prompt, ms | Speed-up | ms a token | Speed-up |")
    print("|---|---|---|---|---|")
    results: dict[str, Phases] = {}
    for mode in MODES:
        times = zip(*(astuple(turns[mode]) for turns in rounds), strict=True)
        own = results[mode] = Phases(*map(statistics.median, times))
        baseline = results["bf16"]
        print(
            f"| {mode} | {own.prompt_ms:.0f} | {baseline.prompt_ms / own.prompt_ms:.2f} "
            f"| {own.ms_per_token:.2f} | {baseline.ms_per_token / own.ms_per_token:.2f} |"
        )
    return results


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    subject = parser.add_mutually_exclusive_group()
    subject.add_argument("--shape", choices=list(SHAPES), default="llama-3-8b")
    subject.add_argument("--model", help="a causal language model in floats: a name or a folder")
    parser.add_argument("--prompt", type=int, default=512, metavar="TOKENS", help="with --model")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("there is no GPU; try --device cpu --shape tiny")
    if options.prompt < 1:
        parser.error("a prompt has at least one token")
    device = torch.device(options.device)

    hardware = torch.cuda.get_device_name() if device.type == "cuda" else "the CPU"
    print(f"{options.model or options.shape} at batch 1 on {hardware}, torch {torch.__version__}\n")
    results: Mapping[str, Result | Phases]
    if options.model:
        results = report_real_model(options.model, options.prompt, device)
    else:
        results = report_random_model(SHAPES[options.shape], device)
    if options.json:
        modes = {mode: asdict(result) for mode, result in results.items()}
        options.json.write_text(json.dumps({"hardware": hardware, "modes": modes}, indent=2))


if __name__ == "__main__":
    main()
