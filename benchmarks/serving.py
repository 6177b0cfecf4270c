"""Times stock vLLM and the mxfp4 plug-in on one checkpoint, one after the other.

Decoding is 64 greedy steps after a 128-token prompt, and each time is the best of three or more.
Every engine starts in a process of its own, with empty caches. The run fails if W4A16's
log-probabilities stray from stock vLLM's.
"""

import argparse
import json
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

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
MODES = {"W4A16": "unquantized", "W4A8": "fp8", "W4A4": "mxfp4"}
ENGINE = {
    "dtype": "bfloat16", "skip_tokenizer_init": True, "enable_prefix_caching": False,
    "max_model_len": 2048, "max_num_batched_tokens": 4096, "max_num_seqs": 32,
    "kv_cache_memory_bytes": 1 << 32, "compilation_config": {"max_cudagraph_capture_size": 64},
}  # fmt: skip
BATCHES, SHORT_PROMPT, STEPS, LONG_PROMPT = (1, 32), 128, 64, 2000
LEAST_ROUNDS, MOST_ROUNDS, AGREEMENT = 3, 12, 1.02
SPEEDS = (*(f"decode, batch {batch}" for batch in BATCHES), f"{LONG_PROMPT}-token prompt")
LARGEST_DIFFERENCE = 0.05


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
    """The options of each engine. Stock ones come first."""
    stock = {"stock": {}}
    if has_experts:
        stock = {f"stock, {name}": {"moe_backend": name} for name in ("marlin", "triton")}
    return stock | {
        f"mxfp4, {mode}": {
            "quantization": "mxfp4_kernels",
            "additional_config": {"mxfp4": {"activations": MODES[mode]}},
        }
        for mode in modes
    }


def prompts(count: int, length: int, vocabulary: int) -> list[dict[str, list[int]]]:
    ids = torch.randint(vocabulary, (count, length), generator=torch.Generator().manual_seed(0))
    return [{"prompt_token_ids": row} for row in ids.tolist()]


def measure(model: str, options: dict[str, Any], is_timed: bool) -> dict[str, Any]:
    import vllm

    start = time.perf_counter()
    llm = vllm.LLM(model, **ENGINE | options)
    result: dict[str, Any] = {"start": time.perf_counter() - start}
    vocabulary = llm.llm_engine.model_config.get_vocab_size()

    def generate(count: int, length: int, new: int, **more: Any) -> tuple[Any, float]:
        batch = prompts(count, length, vocabulary)
        sampling = vllm.SamplingParams(
            temperature=0, max_tokens=new, ignore_eos=True, detokenize=False, **more
        )
        start = time.perf_counter()
        outputs = llm.generate(batch, sampling, use_tqdm=False)
        return outputs, time.perf_counter() - start

    def seconds(count: int, length: int, new: int) -> float:
        """Until the best two agree, since vLLM's Triton experts compile as new batches arrive."""
        times = sorted(generate(count, length, new)[1] for _ in range(LEAST_ROUNDS))
        while times[1] > AGREEMENT * times[0] and len(times) < MOST_ROUNDS:
            times = sorted([*times, generate(count, length, new)[1]])
        return times[0]

    (output,), _ = generate(1, 9, 1, prompt_logprobs=0)
    pairs = zip(output.prompt_token_ids[1:], output.prompt_logprobs[1:], strict=True)
    result["logprobs"] = [found[token].logprob for token, found in pairs]
    if is_timed:
        # The difference of two runs leaves out the prompt.
        rates = [
            batch
            * STEPS
            / (seconds(batch, SHORT_PROMPT, 8 + STEPS) - seconds(batch, SHORT_PROMPT, 8))
            for batch in BATCHES
        ]
        rates.append(LONG_PROMPT / seconds(1, LONG_PROMPT, 1))
        result["tokens_per_second"] = dict(zip(SPEEDS, rates, strict=True))
    return result


def run_engine(model: str, options: dict[str, Any], restarts: bool) -> dict[str, Any]:
    """With `restarts`, the timed engine is a second one, which finds the first one's caches."""
    starts = []
    with tempfile.TemporaryDirectory() as caches:
        for name in (
            "MXFP4_CACHE_DIR",
            "VLLM_CACHE_ROOT",
            "TRITON_CACHE_DIR",
            "TORCHINDUCTOR_CACHE_DIR",
        ):
            os.environ[name] = f"{caches}/{name}"
        for is_timed in [False, True] if restarts else [True]:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                result = process.submit(measure, model, options, is_timed).result()
            starts.append(result.pop("start"))
    return result | {"start_seconds": starts}


def report(results: dict[str, dict[str, Any]]) -> None:
    stock = [result for name, result in results.items() if name.startswith("stock")]
    best = {speed: max(each["tokens_per_second"][speed] for each in stock) for speed in SPEEDS}
    print("Tokens a second, with the ratio to the faster stock engine")
    print(f"{'':14}", *(f"{title:>20}" for title in (*SPEEDS, "log-prob. difference", "start, s")))
    wrong = []
    for name, result in results.items():
        ours, theirs = (torch.tensor(each["logprobs"]) for each in (result, stock[0]))
        difference = (ours - theirs).abs().max().item()
        rates = result["tokens_per_second"].items()
        cells = [f"{rate:.0f} ({rate / best[speed]:.2f}x)" for speed, rate in rates]
        cells += [f"{difference:.3f}", ", then ".join(f"{s:.0f}" for s in result["start_seconds"])]
        print(f"{name:14}", *(f"{cell:>20}" for cell in cells))
        limit = LARGEST_DIFFERENCE if name.endswith("W4A16") else torch.inf
        wrong += [] if difference < limit else [name]  # NaN is wrong in any mode
    if wrong:
        raise SystemExit(f"log-probabilities are too far from stock vLLM's: {'; '.join(wrong)}")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help=f"a checkpoint, or for random weights {' or '.join(SHAPES)}")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["W4A16", "W4A8"])
    parser.add_argument("--restart", action="store_true", help="also time a start with full caches")
    parser.add_argument("--json", type=Path, help="a file for the results")
    options = parser.parse_args(arguments)
    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    # Or importing transformers could start CUDA in a process that vLLM is going to fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

    with tempfile.TemporaryDirectory() as scratch:
        model = scratch if options.model in SHAPES else options.model
        if options.model in SHAPES:
            write_random_model(SHAPES[options.model], Path(scratch))
        settings = transformers.AutoConfig.from_pretrained(model).get_text_config().to_dict()
        has_experts = any(key.endswith("_experts") and value for key, value in settings.items())
        results = {}
        for name, engine in contestants(has_experts, options.modes).items():
            results[name] = run_engine(model, engine, options.restart)
            if options.json:
                options.json.write_text(json.dumps(results, indent=2))
    report(results)


if __name__ == "__main__":
    main()
