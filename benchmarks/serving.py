"""Times each of vLLM's own MXFP4 engines and the mxfp4 plug-in on one checkpoint.

Decoding is 64 greedy steps after a 128-token prompt, and each time is the best of three or more.
Every engine starts in a process of its own, with empty caches, and is timed while the others idle.

The run fails if the plug-in's layers, given the same inputs and the same routing, stray from the
first stock engine's. A dense model's log-probabilities must agree too. A mixture's are only
printed: one rounding can send a token to another expert, which moves them more than a fault might.
"""

import argparse
import functools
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

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from mxfp4._checkpoints import published
from mxfp4._core.integers import next_power_of_two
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
STOCK = "marlin", "humming", "triton"  # the last runs only experts
ENGINES = *STOCK, *MODES, "unfused", "whole"
# vLLM pads a batch to the next size that it has captured, so 25 becomes 32.
BATCHES, CAPTURED = (1, 25, 32, 128), (1, 32, 128)
SHORT_PROMPT, FIRST_STEPS, STEPS = 128, 8, 64
PROMPTS = (1, 2000), (8, 1000)  # how many, and how long
CHECKED_BATCHES = [*CAPTURED, 2000]
ENGINE = {
    "dtype": "bfloat16", "skip_tokenizer_init": True, "enable_prefix_caching": False,
    "max_model_len": 2048, "max_num_batched_tokens": 8192, "max_num_seqs": max(BATCHES),
    "compilation_config": {"cudagraph_capture_sizes": [*CAPTURED]},
    "gpu_memory_utilization": 0.05,  # or vLLM refuses to start beside another engine
    "worker_extension_cls": "serving_worker.LayerProbe",
}  # fmt: skip
CACHES = (
    "MXFP4_CACHE_DIR", "VLLM_CACHE_ROOT", "TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR",
    "HUMMING_CACHE_DIR",
)  # fmt: skip
RANDOM_ADAPTER, ADAPTER_RANK = "random", 16
LEAST_ROUNDS, MOST_ROUNDS, AGREEMENT = 3, 12, 1.02
SPEEDS = (
    *(f"decode, batch {batch}" for batch in BATCHES),
    *(f"prompts, {count} x {length}" for count, length in PROMPTS),
)
# Of a layer's worst row. Each is about twice what the mode's rounding does to a layer of experts.
LARGEST_LAYER_ERROR = {"W4A16": 0.02, "W4A8": 0.12, "W4A4": 0.5}
LARGEST_LOGPROB_DIFFERENCE = 0.05


def stored_shapes(name: str, shape: list[int], is_quantized: bool) -> dict[str, list[int]]:
    """Of what a checkpoint holds for a float model's tensor."""
    if name.endswith("_proj"):  # gpt-oss's experts, which are [E, K, N] as floats
        scales = [shape[0], shape[2], shape[1] // 32]
        return {f"{name}_blocks": [*scales, 16], f"{name}_scales": scales}
    if is_quantized:
        n, k = shape
        return {f"{name}_packed": [n, k // 2], f"{name}_scale": [n, k // 32]}
    return {name: shape}


def describe_random_model(sizes: dict[str, Any], folder: Path, is_whole: bool = False) -> None:
    """Writes the config, and the list of tensors that serving_worker.py makes up.

    It is W4A16: gpt-oss as it is published, or a dense model as `mxfp4 convert` writes it. If it
    `is_whole`, it is as after `mxfp4 convert --head`, which also quantises gpt-oss's attention.
    """
    config = transformers.AutoConfig.for_model(**sizes)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    floats = {name: list(tensor.shape) for name, tensor in model.state_dict().items()}
    if is_whole or config.model_type != "gpt_oss":
        quantized = quantize_model(
            model, head=is_whole
        ).quantized  # which describes it in its config
    else:
        quantized, model.config.quantization_config = [], published.describe_gpt_oss()
    tensors = {}
    for name, shape in floats.items():
        tensors |= stored_shapes(name, shape, name.removesuffix(".weight") in quantized)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    (folder / "tensors.json").write_text(json.dumps(tensors))


def write_random_adapter(config: Any, folder: Path) -> None:
    """For gpt-oss's experts, as PEFT saves it. It changes the weights by about half their size."""
    hidden, inner, tensors = config.hidden_size, config.intermediate_size, {}
    rows, generator = ADAPTER_RANK * config.num_local_experts, torch.Generator().manual_seed(0)
    stacks = ("experts.base_layer", 2 * inner, hidden), ("experts", hidden, inner)
    for layer in range(config.num_hidden_layers):
        for stack, n, k in stacks:
            for factor, shape in ("A", (rows, k)), ("B", (n, rows)):
                name = f"base_model.model.model.layers.{layer}.mlp.{stack}.lora_{factor}.weight"
                tensors[name] = (0.045 * torch.randn(shape, generator=generator)).bfloat16()
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    settings = {"r": ADAPTER_RANK, "lora_alpha": ADAPTER_RANK, "target_modules": ["experts"]}
    (folder / "adapter_config.json").write_text(json.dumps(settings))


def adapter_options(adapter: str, config: Any, scratch: Path) -> dict[str, Any]:
    """An engine's, and under "adapter" the folder that `measure` gives each request."""
    folder, targets = Path(adapter), None
    if adapter == RANDOM_ADAPTER:
        folder, targets = scratch / "adapter", ["experts"]
        write_random_adapter(config, folder)
    rank = json.loads((folder / "adapter_config.json").read_text())["r"]
    options = {"max_lora_rank": max(8, next_power_of_two(rank)), "lora_target_modules": targets}
    return options | {"enable_lora": True, "adapter": str(folder)}


def contestant(engine: str, has_experts: bool) -> tuple[str, dict[str, Any]]:
    """Its name, which gives its kernels and its mode, and its options."""
    if engine in STOCK:
        return f"{engine}, W4A16", {"moe_backend" if has_experts else "linear_backend": engine}
    name, mode = ("mxfp4", engine) if engine in MODES else (f"mxfp4 {engine}", "W4A16")
    section = {"activations": MODES[mode], "fuse": engine != "unfused"}
    options = {"quantization": "mxfp4_kernels", "additional_config": {"mxfp4": section}}
    return f"{name}, {mode}", options


def cache_bytes(config: Any) -> int:
    """Of keys and values, for the largest batch and a fifth more. Less lets more engines fit."""
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    tokens = max(BATCHES) * (SHORT_PROMPT + FIRST_STEPS + STEPS)
    return int(1.2 * tokens) * config.num_hidden_layers * heads * width * 2 * 2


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
    """The last eight of a short prompt and of a long one, which take different kernels."""
    outputs = (generate(llm, 1, length, 1, prompt_logprobs=0)[0][0] for length in (9, 300))
    return [
        found[token].logprob
        for output in outputs
        for token, found in zip(
            output.prompt_token_ids[-8:], output.prompt_logprobs[-8:], strict=True
        )
    ]


def tokens_per_second(llm: Any) -> dict[str, float]:
    def seconds(*work: int) -> float:
        """Until the best two agree, since vLLM's Triton experts compile as new batches arrive."""
        times = sorted(generate(llm, *work)[1] for _ in range(LEAST_ROUNDS))
        while times[1] > AGREEMENT * times[0] and len(times) < MOST_ROUNDS:
            times = sorted([*times, generate(llm, *work)[1]])
        return times[0]

    def decoding(batch: int) -> float:
        """The difference of two runs leaves out the prompt."""
        long, short = (seconds(batch, SHORT_PROMPT, FIRST_STEPS + more) for more in (STEPS, 0))
        return batch * STEPS / (long - short)

    prompts = (count * length / seconds(count, length, 1) for count, length in PROMPTS)
    return dict(zip(SPEEDS, [*map(decoding, BATCHES), *prompts], strict=True))


def measure(
    options: dict[str, Any], folder: Path, caches: tuple[str, ...], all_started: Barrier, turn: Lock
) -> dict[str, Any]:
    """One engine's life. `folder` takes these caches and its layers' outputs."""
    os.environ.update({name: str(folder / name) for name in caches})
    with ExitStack() as stack:
        try:
            import vllm
            from vllm.lora.request import LoRARequest

            options, start = ENGINE | options, time.perf_counter()
            adapter = options.pop("adapter", None)
            llm = vllm.LLM(**options)
            if adapter:
                request = LoRARequest("adapter", 1, adapter)
                llm.generate = functools.partial(llm.generate, lora_request=request)
            stack.callback(llm.llm_engine.engine_core.shutdown)
            result = {"start_seconds": [time.perf_counter() - start], "logprobs": logprobs(llm)}
            # Whatever compiles on first use does so now, while nothing is being timed.
            for work in *PROMPTS, *((batch, SHORT_PROMPT) for batch in BATCHES):
                generate(llm, *work, FIRST_STEPS)
            file = str(folder / "layers.pt")
            llm.collective_rpc("save_layer_outputs", args=(file, CHECKED_BATCHES))
        finally:
            all_started.wait()
        with turn, stack.pop_all():
            rates = tokens_per_second(llm)
            print(folder.name, rates, flush=True)
    return result | {"tokens_per_second": rates}


def run_together(
    engines: dict[str, dict[str, Any]], scratch: Path, caches: tuple[str, ...]
) -> dict[str, Any]:
    """Starts the engines side by side, and times them in turn. One that fails gives its error."""
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(engines), context) as processes:
        shared, runs = (manager.Barrier(len(engines)), manager.Lock()), {}
        for name, options in engines.items():
            (folder := engine_folder(scratch, name)).mkdir(exist_ok=True)
            runs[name] = processes.submit(measure, options, folder, caches, *shared)
    return {
        name: {"error": repr(run.exception())} if run.exception() else run.result()
        for name, run in runs.items()
    }


def engine_folder(scratch: Path, name: str) -> Path:
    return scratch / name.replace(",", "").replace(" ", "-")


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
    print(f"{'':20}", *(f"{title:>18}" for title in titles))
    for name, result in results.items():
        ours, theirs = (torch.tensor(each["logprobs"]) for each in (result, stock[0]))
        difference, error = (ours - theirs).abs().max().item(), result["layer_error"]
        rates = result["tokens_per_second"].items()
        cells = [f"{rate:.0f} ({rate / best[speed]:.2f}x)" for speed, rate in rates]
        starts = ", then ".join(f"{seconds:.0f}" for seconds in result["start_seconds"])
        cells += [f"{error:.4f}", f"{difference:.3f}", starts]
        print(f"{name:20}", *(f"{cell:>18}" for cell in cells))
        mode = name.rpartition(", ")[2]
        is_comparable = mode == "W4A16" and not has_experts and "whole" not in name
        limit = LARGEST_LOGPROB_DIFFERENCE if is_comparable else torch.inf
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
    parser.add_argument(
        "--engines",
        nargs="+",
        choices=ENGINES,
        help="vLLM's, or ours by their modes; by default all of vLLM's, W4A16 and W4A8. `unfused` "
        "is W4A16 with fusion off, and `whole` is W4A16 on random weights that are all in MXFP4",
    )
    parser.add_argument(
        "--at-once", type=int, default=1, help="engines to start side by side, if the GPU has room"
    )
    parser.add_argument(
        "--adapter",
        nargs="?",
        const=RANDOM_ADAPTER,
        metavar="FOLDER",
        help="give every request this LoRA, or with no folder a random one on gpt-oss's experts",
    )
    parser.add_argument("--restart", action="store_true", help="time a second, cached start")
    parser.add_argument(
        "--keep-caches", action="store_true", help="start sooner, from the usual compile caches"
    )
    parser.add_argument("--json", type=Path, help="a file for the results")
    options = parser.parse_args(arguments)
    if options.at_once < 1:
        parser.error("--at-once must be at least 1")
    if options.engines and not set(options.engines) & set(STOCK):
        parser.error(f"--engines needs one of vLLM's to compare with: {', '.join(STOCK)}")
    if "whole" in (options.engines or ()) and options.model not in SHAPES:
        parser.error("the engine `whole` needs random weights")
    file = Path(f"{options.adapter}/adapter_config.json")
    if options.adapter not in (None, RANDOM_ADAPTER) and not file.exists():
        parser.error(f"--adapter needs a folder that PEFT saved, but there is no {file}")
    try:
        print(*(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES), sep=", ")
    except importlib.metadata.PackageNotFoundError as error:
        parser.error(f"{error.name} is not installed")
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # Or importing transformers could start CUDA in a process that vLLM is going to fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

    with tempfile.TemporaryDirectory() as temporary:
        scratch, is_random = Path(temporary), options.model in SHAPES
        model = scratch / "model" if is_random else options.model
        if is_random:
            describe_random_model(SHAPES[options.model], model)
        config = transformers.AutoConfig.from_pretrained(model).get_text_config()
        has_experts = any(key.endswith("_experts") and n for key, n in config.to_dict().items())
        if not has_experts and "triton" in (options.engines or ()):
            parser.error("the engine `triton` needs a mixture of experts")
        if options.adapter == RANDOM_ADAPTER and config.model_type != "gpt_oss":
            parser.error("--adapter needs a folder, unless the model is a gpt-oss")
        chosen = options.engines or [*STOCK[: 3 if has_experts else 2], "W4A16", "W4A8"]
        if options.adapter and has_experts and not options.engines:
            chosen = ["marlin", "W4A16", "W4A8"]  # vLLM's other experts take no adapter
        shared = {"model": str(model), "kv_cache_memory_bytes": cache_bytes(config)}
        shared |= {"load_format": "random"} if is_random else {}
        shared |= adapter_options(options.adapter, config, scratch) if options.adapter else {}
        engines, results = [], {}
        for engine in sorted(set(chosen), key=ENGINES.index):  # vLLM's own come first
            name, own = contestant(engine, has_experts)
            if engine == "whole":
                describe_random_model(SHAPES[options.model], scratch / engine, is_whole=True)
                own["model"] = str(scratch / engine)
            engines.append((name, shared | own))
        caches = () if options.keep_caches else CACHES
        for start in range(0, len(engines), options.at_once):
            group = dict(engines[start : start + options.at_once])
            first = run_together(group, scratch, caches) if options.restart else {}
            for name, result in run_together(group, scratch, caches).items():
                if "error" not in result:
                    result["start_seconds"][:0] = first.get(name, {}).get("start_seconds", [])
                results[name] = result
            compare_layers(results, scratch)
            if options.json:
                options.json.write_text(json.dumps(results, indent=2))
    report(results, has_experts)


if __name__ == "__main__":
    main()
