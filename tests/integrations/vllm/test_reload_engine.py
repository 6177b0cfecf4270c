"""Reloads, sleeps and saves in whole engines with captured graphs, which need a GPU."""

import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor
from operator import methodcaller

import pytest
import torch

from tests.checkpoints.samples import edited_tensors, tensors_in
from tests.integrations.vllm.ranks import ENGINE
from tests.integrations.vllm.test_engine import BATCHES, COMPILED, MEMORY, NEW_TOKENS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
KINDS = "llama-head", "llama-rotated", "qwen", "gpt-oss-whole"


def start(folder, cache, **options):
    os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CACHE_ROOT": str(cache)}
    import vllm

    return vllm.LLM(str(folder), **ENGINE | MEMORY | COMPILED | options)


def log_probabilities(llm):
    """Each new token, with its log-probability. Decoding replays the captured graphs."""
    from vllm import SamplingParams

    sampling = SamplingParams(
        temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, detokenize=False, logprobs=0
    )
    found = {}
    for number, batch in enumerate(BATCHES):
        prompts = [{"prompt_token_ids": prompt} for prompt in batch]
        for row, output in enumerate(llm.generate(prompts, sampling, use_tqdm=False)):
            (new,) = output.outputs
            for step, (token, each) in enumerate(zip(new.token_ids, new.logprobs, strict=True)):
                found[number, row, step, token] = each[token].logprob
    return found


def fresh(folder, cache, **options):
    return log_probabilities(start(folder, cache, **options))


def lifetime(old, new, old_floats, broken, saved):
    """What one engine gives after each step."""
    llm = start(old, saved.parent / "cache", enable_sleep_mode=True)
    found = {"start": log_probabilities(llm)}

    def reload(folder):
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})

    with pytest.raises(Exception, match="was not loaded"):
        reload(broken)
    found["refused"] = log_probabilities(llm)
    reload(new)
    found["reloaded"] = log_probabilities(llm)
    llm.sleep(level=1)
    llm.wake_up()
    found["level 1"] = log_probabilities(llm)
    llm.collective_rpc("save_sharded_state", kwargs={"path": str(saved)})

    llm.sleep(level=2)
    llm.wake_up(["weights"])
    reload(old_floats)
    llm.wake_up(["kv_cache"])
    found["level 2"] = log_probabilities(llm)

    for name, tensor in tensors_in(new).items():
        llm.apply_model(methodcaller("load_weights", [(name, tensor.cuda())]))
    found["pieces"] = log_probabilities(llm)
    return found


def new_process():
    """vLLM's allocator serves one engine in a process."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@pytest.mark.parametrize("kind", KINDS)
def test_an_engine_gives_a_fresh_ones_log_probabilities(checkpoint, retrained, tmp_path, kind):
    with edited_tensors(broken := retrained.copy(kind, tmp_path)) as tensors:
        del tensors[max(name for name in tensors if "scale" in name)]
    (saved := tmp_path / "saved").mkdir()
    shutil.copy(retrained(kind) / "config.json", saved)
    folders = checkpoint(kind), retrained(kind), checkpoint.floats(kind), broken, saved
    with new_process() as first, new_process() as second, new_process() as third:
        other = second.submit(fresh, retrained(kind), cache := tmp_path / "fresh-cache")
        found, new = first.submit(lifetime, *folders).result(), other.result()
        found["saved"] = third.submit(fresh, saved, cache, load_format="sharded_state").result()

    old = found.pop("start")
    assert old != pytest.approx(new, abs=0.1)
    for step, actual in found.items():
        assert actual == pytest.approx(old if step in ("refused", "level 2") else new, abs=1e-3), (
            step
        )
