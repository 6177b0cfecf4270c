"""Whole engines, which the makers' wheel can run only on a GPU."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch

import mxfp4
from tests.integrations.vllm.ranks import ENGINE

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

PROMPT = [3, 141, 59, 26, 53, 58, 97, 93, 23]
OURS = {"additional_config": {"mxfp4": {"activations": "unquantized"}}}
# Its Triton experts cannot be built for so small a gpt-oss.
STOCK = {"quantization": None, "moe_backend": "marlin"}


def engine_logprobs(folder, options):
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    import vllm
    from vllm.distributed import cleanup_dist_env_and_memory

    memory = {"kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.01}
    llm = vllm.LLM(str(folder), **ENGINE | memory | options)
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
