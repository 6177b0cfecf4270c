"""Times each of vLLM's own MXFP4 engines and the mxfp4 plug-in on one checkpoint.

Decoding is 64 greedy steps after a 128-token prompt, and each time is the best of three or more.
Every engine starts in a process of its own, with empty caches, and is timed while the others idle.

The run fails if the plug-in's layers, given the same inputs and the same routing, stray from the
first stock engine's. A dense model's log-probabilities must agree too. A mixture's are only
printed: one rounding can send a token to another expert, which moves them more than a fault might.
"""

import argparse
import importlib.metadata
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from threading import Barrier, Lock
from typing import Any
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from mxfp4._checkpoints import published
from mxfp4.nn import quantize_model

SHAPES: dict[str, dict[str, Any]] = {
    "llama-3-8b": {
        "model_type": "llama", "num_hidden_layers": 32, "hidden_size": 4096,
        "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8,
        "vocab_size": 128256, "max_position_embeddings": 8192,
    },
    "gpt-oss-20b": {"model_type": "gpt_oss", "num_hidden_layers": 24, "num_local_experts": 32},
}  # fmt: skip
PACKAGES = "vllm", "humming-kernels", "torch"
MODES = {"W4A16": "unquantized", "W4A8": "fp8", "W4A4": "mxfp4"}
BATCHES, SHORT_PROMPT, STEPS, LONG_PROMPT = (1, 32, 128), 128, 64, 2000
ENGINE = {
    "dtype": "bfloat16", "skip_tokenizer_init": True, "enable_prefix_caching": False,
    "max_model_len": 2048, "max_num_batched_tokens": 4096, "max_num_seqs": max(BATCHES),
    "kv_cache_memory_bytes": 1 << 32, "compilation_config": {"cudagraph_capture_sizes": [*BATCHES]},
    "gpu_memory_utilization": 0.05,  # or vLLM refuses to start beside another engine
    "worker_extension_cls": "serving.LayerProbe",
}  # fmt: skip
CACHES = (
    "MXFP4_CACHE_DIR", "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR",
    "HUMMING_CACHE_DIR",
)  # fmt: skip
LEAST_ROUNDS, MOST_ROUNDS, AGREEMENT = 3, 12, 1.02
SPEEDS = (*(f"decode, batch {batch}" for batch in BATCHES), f"{LONG_PROMPT}-token prompt")
# Of a layer's worst row. Each is about twice what the mode's rounding does to a layer of experts.
LARGEST_LAYER_ERROR = {"W4A16": 0.02, "W4A8": 0.12, "W4A4": 0.5}
LARGEST_LOGPROB_DIFFERENCE = 0.05
PROJECTED_COLUMNS = 64


def random_weight(shape: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Codes and scales, for values with a deviation of about 0.015."""
    *rows, k = shape
    codes = torch.empty((*rows, k // 16), dtype=torch.int64).random_(-(2**63), None)
    return codes.view(torch.uint8), torch.randint(118, 121, (*rows, k // 32), dtype=torch.uint8)


def random_tensors(name: str, shape: tuple[int, ...], is_dense: bool) -> dict[str, Tensor]:
    if name.endswith("_proj"):  # gpt-oss's experts, which are [E, K, N] as floats
        codes, scales = random_weight((shape[0], shape[2], shape[1]))
        return {f"{name}_blocks": codes.unflatten(-1, (-1, 16)), f"{name}_scales": scales}
    if is_dense and name.endswith("_proj.weight"):
        return dict(zip((f"{name}_packed", f"{name}_scale"), random_weight(shape), strict=True))
    if "norm" in name:
        return {name: torch.ones(shape, dtype=torch.bfloat16)}
    # Large embeddings keep the tokens apart, so that they are not all routed alike.
    return {name: (torch.randn(shape) * (1 if "embed" in name else 0.01)).bfloat16()}


def write_random_model(sizes: dict[str, Any], folder: Path) -> None:
    """In W4A16: gpt-oss as it is published, and a dense model as `mxfp4 convert` writes it."""
    config = transformers.AutoConfig.for_model(**sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    is_dense = config.model_type != "gpt_oss"
    torch.manual_seed(0)
    weight_map = {}
    for number, (name, tensor) in enumerate(model.state_dict().items()):
        tensors, file = random_tensors(name, tuple(tensor.shape), is_dense), f"{number}.safetensors"
        save_file(tensors, folder / file)
        weight_map |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    if is_dense:
        quantize_model(model, activations="unquantized")  # which describes it in its config
    else:
        model.config.quantization_config = published.describe_gpt_oss()
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)


def contestants(has_experts: bool, modes: list[str]) -> dict[str, dict[str, Any]]:
    """The options of each engine, by its kernels and mode. vLLM's own come first."""
    stock = {
        name: {"moe_backend" if has_experts else "linear_backend": name}
        for name in ("marlin", "humming", *(["triton"] if has_experts else []))
    }
    return {f"{name}, W4A16": options for name, options in stock.items()} | {
        f"mxfp4, {mode}": {
            "quantization": "mxfp4_kernels",
            "additional_config": {"mxfp4": {"activations": MODES[mode]}},
        }
        for mode in modes
    }


@torch.inference_mode()
def layer_outputs(model: torch.nn.Module, config: Any, batches: list[int]) -> dict[str, Tensor]:
    """What each quantised layer makes of seeded inputs, which are the same in every engine.

    Rows are projected onto a few random directions, which keeps the relative size of an error.
    """
    from vllm.forward_context import set_forward_context
    from vllm.model_executor.layers.fused_moe import MoERunner
    from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

    generator = torch.Generator(next(model.parameters()).device)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=generator.device)

    def run(layer: Any, tokens: int) -> Tensor:
        if isinstance(layer, LinearBase):
            y = layer(normal(tokens, layer.input_size).bfloat16())
            return y[0] if isinstance(y, tuple) else y
        x = normal(tokens, width := layer.moe_config.hidden_dim_unpadded).bfloat16()
        # Each token ranks the experts at random. No two tie, so every engine picks the same ones.
        logits = normal(tokens, layer.moe_config.num_logical_experts).argsort() / -4
        with mock.patch.object(layer, "gate", None), set_forward_context(None, config):
            return layer(x, logits.to(layer.moe_config.router_logits_dtype))[:, :width]

    outputs = {}
    for name, layer in model.named_modules():
        if isinstance(layer, MoERunner) or (
            isinstance(layer, LinearBase)
            and not isinstance(layer.quant_method, UnquantizedLinearMethod)
        ):
            generator.manual_seed(0)
            y = torch.cat([run(layer, tokens).float() for tokens in batches])
            outputs[name] = (y @ normal(y.shape[1], PROJECTED_COLUMNS)).cpu()
    return outputs


class LayerProbe:
    """vLLM mixes this into its worker, whose process holds the model."""

    def save_layer_outputs(self: Any, file: str) -> None:
        torch.save(layer_outputs(self.get_model(), self.vllm_config, [*BATCHES, LONG_PROMPT]), file)


def layer_error(actual: dict[str, Tensor], expected: dict[str, Tensor]) -> float:
    """The worst row's error in any layer, relative to that layer's typical row."""
    errors = [
        (actual[name] - rows).norm(dim=1).max() / rows.square().sum(1).mean().sqrt()
        for name, rows in expected.items()
    ]
    return torch.stack(errors).max().item()


def generate(llm: Any, count: int, length: int, new: int, **more: Any) -> tuple[Any, float]:
    """The outputs for `count` random prompts, and the seconds that they took."""
    import vllm

    vocabulary = llm.llm_engine.model_config.get_vocab_size()
    ids = torch.randint(vocabulary, (count, length), generator=torch.Generator().manual_seed(0))
    prompts = [{"prompt_token_ids": row} for row in ids.tolist()]
    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=new, ignore_eos=True, detokenize=False, **more
    )
    start = time.perf_counter()
    outputs = llm.generate(prompts, sampling, use_tqdm=False)
    return outputs, time.perf_counter() - start


def logprobs(llm: Any) -> list[float]:
    (output,), _ = generate(llm, 1, 9, 1, prompt_logprobs=0)
    pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    return [found[token].logprob for token, found in pairs]


def tokens_per_second(llm: Any) -> dict[str, float]:
    def seconds(*work: int) -> float:
        """Until the best two agree, since vLLM's Triton experts compile as new batches arrive."""
        times = sorted(generate(llm, *work)[1] for _ in range(LEAST_ROUNDS))
        while times[1] > AGREEMENT * times[0] and len(times) < MOST_ROUNDS:
            times = sorted([*times, generate(llm, *work)[1]])
        return times[0]

    # The difference of two runs leaves out the prompt.
    rates = [
        batch * STEPS / (seconds(batch, SHORT_PROMPT, 8 + STEPS) - seconds(batch, SHORT_PROMPT, 8))
        for batch in BATCHES
    ]
    return dict(zip(SPEEDS, [*rates, LONG_PROMPT / seconds(1, LONG_PROMPT, 1)], strict=True))


def measure(
    model: str, options: dict[str, Any], folder: Path, all_started: Barrier, turn: Lock
) -> dict[str, Any]:
    """One engine's life. `folder` takes its caches and its layers' outputs."""
    os.environ.update({name: str(folder / name) for name in CACHES})
    with ExitStack() as stack:
        try:
            import vllm

            start = time.perf_counter()
            llm = vllm.LLM(model, **ENGINE | options)
            stack.callback(llm.llm_engine.engine_core.shutdown)
            result = {"start_seconds": [time.perf_counter() - start], "logprobs": logprobs(llm)}
            # Whatever compiles on first use does so now, while nothing is being timed.
            for work in (1, LONG_PROMPT), *((batch, SHORT_PROMPT) for batch in BATCHES):
                generate(llm, *work, 8)
        finally:
            all_started.wait()
        with turn, stack.pop_all():
            rates = tokens_per_second(llm)
            print(folder.name, rates, flush=True)
            llm.collective_rpc("save_layer_outputs", args=(str(folder / "layers.pt"),))
    return result | {"tokens_per_second": rates}


def run_together(model: str, engines: dict[str, dict[str, Any]], scratch: Path) -> dict[str, Any]:
    """Starts the engines side by side, and times them in turn. One that fails gives its error."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(engines), context) as processes:
        shared, runs = (manager.Barrier(len(engines)), manager.Lock()), {}
        for name, options in engines.items():
            (folder := engine_folder(scratch, name)).mkdir(exist_ok=True)
            runs[name] = processes.submit(measure, model, options, folder, *shared)
    return {
        name: {"error": repr(run.exception())} if run.exception() else run.result()
        for name, run in runs.items()
    }


def engine_folder(scratch: Path, name: str) -> Path:
    return scratch / name.replace(", ", "-")


def compare_layers(results: dict[str, dict[str, Any]], scratch: Path) -> None:
    """Adds each engine's `layer_error` from the first that ran."""
    expected = None
    for name, result in results.items():
        if "error" not in result:
            actual = torch.load(engine_folder(scratch, name) / "layers.pt")
            expected = expected or actual
            result["layer_error"] = layer_error(actual, expected)


def report(results: dict[str, dict[str, Any]], has_experts: bool) -> None:
    faults = [
        f"{name} failed: {each['error']}" for name, each in results.items() if "error" in each
    ]
    results = {name: result for name, result in results.items() if "error" not in result}
    stock = [result for name, result in results.items() if not name.startswith("mxfp4")]
    if not stock:
        raise SystemExit("\n".join(faults))
    notes: list[str] = []
    best = {speed: max(each["tokens_per_second"][speed] for each in stock) for speed in SPEEDS}
    print("Tokens a second, with the ratio to the fastest of vLLM's own engines")
    titles = *SPEEDS, "layer error", "log-prob. diff.", "start, s"
    print(f"{'':14}", *(f"{title:>18}" for title in titles))
    for name, result in results.items():
        ours, theirs = (torch.tensor(each["logprobs"]) for each in (result, stock[0]))
        difference, error = (ours - theirs).abs().max().item(), result["layer_error"]
        rates = result["tokens_per_second"].items()
        cells = [f"{rate:.0f} ({rate / best[speed]:.2f}x)" for speed, rate in rates]
        starts = ", then ".join(f"{seconds:.0f}" for seconds in result["start_seconds"])
        cells += [f"{error:.4f}", f"{difference:.3f}", starts]
        print(f"{name:14}", *(f"{cell:>18}" for cell in cells))
        mode = name.rpartition(", ")[2]
        limit = LARGEST_LOGPROB_DIFFERENCE if mode == "W4A16" and not has_experts else torch.inf
        # A wrong stock engine is still the one to beat. NaN fails both comparisons.
        found = faults if name.startswith("mxfp4") else notes
        if not error < LARGEST_LAYER_ERROR[mode]:
            found.append(f"{name} has a layer that is too far from the first engine's")
        if not difference < limit:
            found.append(f"{name} has log-probabilities that are too far from the first engine's")
    for note in notes:
        print("Note:", note)
    if faults:
        raise SystemExit("\n".join(faults))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a checkpoint, or for random weights {' or '.join(SHAPES)}")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["W4A16", "W4A8"])
    parser.add_argument(
        "--at-once", type=int, default=1, help="engines to start side by side, if the GPU has room"
    )
    parser.add_argument("--restart", action="store_true", help="time a second, cached start")
    parser.add_argument("--json", type=Path, help="a file for the results")
    options = parser.parse_args(arguments)
    if options.at_once < 1:
        parser.error("--at-once must be at least 1")
    try:
        print(*(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES), sep=", ")
    except importlib.metadata.PackageNotFoundError as error:
        parser.error(f"{error.name} is not installed")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # Or importing transformers could start CUDA in a process that vLLM is going to fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

    with tempfile.TemporaryDirectory() as temporary:
        scratch, model = Path(temporary), options.model
        if model in SHAPES:
            (folder := scratch / model).mkdir()
            write_random_model(SHAPES[model], folder)
            model = str(folder)
        settings = transformers.AutoConfig.from_pretrained(model).get_text_config().to_dict()
        has_experts = any(key.endswith("_experts") and value for key, value in settings.items())
        engines, results = list(contestants(has_experts, options.modes).items()), {}
        for start in range(0, len(engines), options.at_once):
            group = dict(engines[start : start + options.at_once])
            first = run_together(model, group, scratch) if options.restart else {}
            for name, result in run_together(model, group, scratch).items():
                if "error" not in result:
                    result["start_seconds"][:0] = first.get(name, {}).get("start_seconds", [])
                results[name] = result
            compare_layers(results, scratch)
            if options.json:
                options.json.write_text(json.dumps(results, indent=2))
    report(results, has_experts)


if __name__ == "__main__":
    main()
