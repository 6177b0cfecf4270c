"""Whole engines, which the makers' wheel can run only on a GPU."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

import mxfp4
from mxfp4._ops import prepared
from mxfp4._runtime import cuda_driver
from tests.backends.mma.as_if import AsIf
from tests.integrations.vllm.checkpoints import deepen
from tests.integrations.vllm.ranks import ENGINE
from tests.support import relative_error

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

PROMPT = [3, 141, 59, 26, 53, 58, 97, 93, 23]
OURS = {"additional_config": {"mxfp4": {"activations": "unquantized"}}}
MEMORY = {"kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.01}
# Its Triton experts cannot be built for so small a gpt-oss.
STOCK = {"quantization": None, "moe_backend": "marlin"}


def engine_logprobs(folder, options):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    import vllm
    from vllm.distributed import cleanup_dist_env_and_memory

    llm = vllm.LLM(str(folder), **ENGINE | MEMORY | options)
    sampling = vllm.SamplingParams(max_tokens=1, detokenize=False, prompt_logprobs=0)
    (output,) = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
    del llm
    cleanup_dist_env_and_memory()
    pairs = zip(PROMPT[1:], output.prompt_logprobs[1:], strict=True)
    return [found[token].logprob for token, found in pairs]


@pytest.fixture(scope="module")
def process():
    """The other tests keep process groups of their own in this one."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield pool


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *(
            pytest.param(kind, OURS, id=kind)
            for kind in ("llama", "llama-rotated", "llama-quark", "qwen", "qwen-rotated", "gpt-oss")
        ),
        *(pytest.param(kind, STOCK, id=f"{kind}-stock") for kind in ("llama", "qwen", "gpt-oss")),
    ],
)
@torch.inference_mode()
def test_log_probabilities_match_from_pretraineds(checkpoint, process, kind, options):
    folder = checkpoint(kind)
    actual = process.submit(engine_logprobs, folder, options).result()
    model = mxfp4.from_pretrained(folder, dtype=torch.float32, activations="unquantized")
    ids = torch.tensor(PROMPT, device=model.device)
    expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
    assert actual == pytest.approx(expected.flatten().tolist(), abs=0.05)


LAYERS, NEW_TOKENS = 2, 4
COMPILED = {
    "enforce_eager": False, "max_num_batched_tokens": 256, "enable_prefix_caching": False,
    "compilation_config": {"cudagraph_capture_sizes": [1, 4, 16]},
}  # fmt: skip
# One prompt that is padded to a captured size, and then a batch of many tokens.
BATCHES = [PROMPT], [[(7 * i + 31 * j) % 200 for i in range(56)] for j in range(3)]
# For each checkpoint: how far a layer's inputs may differ, and how far a log-probability.
FUSED_KINDS = {"llama": (0.03, 0.1), "llama-w4a8": (0.15, 0.5)}


def record_attention_inputs(model, inputs):
    """Prompts run attention between the captured pieces, where it can be watched."""
    from vllm.model_executor.layers.attention import Attention

    for layer in (each for each in model.modules() if isinstance(each, Attention)):

        def forward(layer, *arguments, attend=layer.impl.forward, **options):
            *tensors, _, metadata = arguments[:5]
            if metadata.max_query_len > 1:
                rows = [each[: metadata.num_actual_tokens].flatten(1) for each in tensors]
                inputs.append(torch.cat(rows, 1).float().cpu().numpy())
            return attend(layer, *arguments, **options)

        layer.impl.forward = forward


def decoded(llm, batch, **options):
    """For each prompt: all its tokens, and the log-probabilities of the new ones."""
    import vllm

    sampling = vllm.SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False, logprobs=0
    )
    prompts = [{"prompt_token_ids": prompt} for prompt in batch]
    for output in llm.generate(prompts, sampling, use_tqdm=False, **options):
        (new,) = output.outputs
        found = [each[t].logprob for t, each in zip(new.token_ids, new.logprobs, strict=True)]
        yield [*output.prompt_token_ids, *new.token_ids], found


def compiled_engine_results(folder, fuse):
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CACHE_ROOT": f"{folder}-{fuse}"}
    import vllm

    section = {"additional_config": {"mxfp4": {"fuse": fuse}}}
    llm, inputs = vllm.LLM(str(folder), **ENGINE | MEMORY | COMPILED | section), []
    llm.apply_model(lambda model: record_attention_inputs(model, inputs))
    with mock.patch.object(cuda_driver, "Function", wraps=cuda_driver.Function) as loads:
        sequences = [each for batch in BATCHES for each in decoded(llm, batch)]
    calls = (call for variants in prepared.calls.values() for _, call, _ in variants)
    steps = {
        (bool(gemm.prologue.norm), bool(gemm.epilogue.glu), bool(gemm.epilogue.residual_dtype))
        for call in calls
        for gemm in call.products
    }
    return {"inputs": inputs, "sequences": sequences, "steps": steps, "loads": loads.call_count}


@pytest.fixture(scope="module")
def compiled_engines(checkpoint, tmp_path_factory):
    """By kind: the checkpoint, and a fused and an unfused engine's results. All start together."""
    parent, context = tmp_path_factory.mktemp("deep"), multiprocessing.get_context("spawn")
    folders = {kind: deepen(checkpoint.copy(kind, parent), LAYERS) for kind in FUSED_KINDS}
    with ProcessPoolExecutor(2 * len(folders), context) as pool:
        yield {
            kind: (
                folder,
                *(pool.submit(compiled_engine_results, folder, f) for f in (True, False)),
            )
            for kind, folder in folders.items()
        }


@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_fused_and_unfused_engines_agree_layer_by_layer(compiled_engines, kind):
    fused, unfused = (run.result()["inputs"] for run in compiled_engines[kind][1:])
    assert len(fused) == LAYERS * len(BATCHES)
    for actual, expected in zip(fused, unfused, strict=True):
        error = relative_error(torch.tensor(actual), torch.tensor(expected).double())
        assert error < FUSED_KINDS[kind][0]


@torch.inference_mode()
def decoding_errors(folder, sequences):
    """Of each new token's log-probability."""
    model = mxfp4.from_pretrained(folder, dtype=torch.float32, activations="unquantized")
    errors = []
    for tokens, actual in sequences:
        ids = torch.tensor(tokens)
        expected = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        errors.append(expected.flatten()[-NEW_TOKENS:] - torch.tensor(actual))
    return torch.cat(errors).abs()


@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_a_fused_engine_decodes_as_from_pretrained_does(compiled_engines, kind):
    folder, fused, _ = compiled_engines[kind]
    assert decoding_errors(folder, fused.result()["sequences"]).max() < FUSED_KINDS[kind][1]


@pytest.mark.parametrize("kind", FUSED_KINDS)
def test_a_fused_engine_has_no_plain_product_and_loads_nothing_while_serving(
    compiled_engines, kind
):
    fused, unfused = (run.result() for run in compiled_engines[kind][1:])
    assert (fused["loads"], unfused["loads"]) == (0, 0)
    assert unfused["steps"] == {(False, False, False)}
    if torch.cuda.get_device_capability() >= (8, 0) and not torch.version.hip:
        assert fused["steps"] == {(True, False, False), (True, True, False), (False, False, True)}


def results_as_if(target, folder):
    AsIf(target).install()
    with mock.patch.object(cuda_driver, "Function", wraps=cuda_driver.Function) as loads:
        sequences = compiled_engine_results(folder, fuse=True)["sequences"]
    return sequences, {load.args[1] for load in loads.call_args_list}


# One rounding can tip a token that is between two experts.
@pytest.mark.parametrize(
    ("kind", "kernel", "strays"), [("llama", "gemm_tiles", 0), ("gpt-oss", "experts_sorted", 2)]
)
def test_a_model_generates_on_an_rtx_cards_kernels(checkpoint, tmp_path, kind, kernel, strays):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only an H100 or H200 stands in for other GPUs")
    folder = checkpoint.copy(kind, tmp_path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        sequences, kernels = pool.submit(results_as_if, "sm_86", folder).result()
    assert kernel in kernels
    assert not kernels & {"gemm_split_k", "experts_split_k", "route"}
    assert (~(decoding_errors(folder, sequences) < 0.1)).sum() <= strays
