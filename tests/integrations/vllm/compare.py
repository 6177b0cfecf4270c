"""Compares the layers of vLLM's ranks with those of `mxfp4.from_pretrained`."""

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import QKVParallelLinear, RowParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

import mxfp4
from tests.integrations.vllm.ranks import DEVICE

TOKENS = 9
_FUSED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}


def our_layers(model):
    """By transformers' names."""
    found = {}
    for name, layer in model.named_modules():
        if type(getattr(layer, "quant_method", None)).__module__.startswith("mxfp4."):
            name = name.replace(".attn.", ".self_attn.").replace(".block_sparse_moe.", ".mlp.")
            found[name.removesuffix(".routed_experts")] = layer
    return found


def inputs(features):
    return torch.randn(TOKENS, features).to(DEVICE, torch.bfloat16)


def _assert_sum(shares, expected, name):
    """One rank has the library's own bits. With more, each share was rounded by itself."""
    assert expected.isfinite().all()
    assert expected.any()
    if len(shares) == 1:
        assert torch.equal(shares[0], expected), name
        return
    shares, expected = torch.stack(shares).float(), expected.float()
    allowed = 2**-8 * (shares.abs().sum(0) + expected.abs()) + 1e-4 * expected.abs().max()
    assert ((shares.sum(0) - expected).abs() <= allowed).all(), name


def _run(layer, x):
    if isinstance(layer, ParallelLMHead):
        return layer.quant_method.apply(layer, x, bias=None)
    result = layer(x)
    return result[0] if isinstance(result, tuple) else result


def _check_rows(name, shards, linear):
    x = inputs(linear.in_features)
    for shard in shards:
        shard.reduce_results = False
    shares = [_run(*pair) for pair in zip(shards, x.chunk(len(shards), -1), strict=True)]
    _assert_sum(shares, linear(x), name)


def _check_columns(name, shards, parts):
    x = inputs(parts[0].in_features)
    results, first = [_run(shard, x) for shard in shards], shards[0]
    sizes = getattr(first, "output_partition_sizes", [results[0].shape[1]])
    for index, part in enumerate(parts):
        # With more ranks than key heads, several ranks have the same one.
        copies = first.num_kv_head_replicas if index and isinstance(first, QKVParallelLinear) else 1
        for start in range(copies):
            whole = torch.cat([y.split(sizes, 1)[index] for y in results[start::copies]], 1)
            actual = whole[:, : part.out_features]  # the vocabulary is padded
            # A GPU's plan follows N, and so does its order of summation.
            rtol = 0 if DEVICE == "cpu" else 2**-7
            torch.testing.assert_close(actual, part(x), rtol=rtol, atol=rtol / 100, msg=name)


def _check_experts(name, shards, experts):
    x = inputs(experts.hidden_size)
    ids = torch.rand(TOKENS, experts.num_experts).argsort()[:, :2].to(DEVICE, torch.int32)
    ids[-1], ids[0, 0] = -1, -1  # as vLLM marks padding
    weights = torch.rand(TOKENS, 2, device=DEVICE) + 0.25
    shares = [shard.forward_modular(x, weights, ids) for shard in shards]
    _assert_sum(shares, experts(x, ids, weights), name)


@torch.inference_mode()
def assert_same_layers(models, folder, activations=None):
    """Every MXFP4 layer of the checkpoint must be on our kernels, and give the same numbers."""
    reference = mxfp4.from_pretrained(folder, device=DEVICE, dtype=torch.bfloat16)
    kinds = mxfp4.nn.Linear, mxfp4.nn.Experts
    left = {name: layer for name, layer in reference.named_modules() if isinstance(layer, kinds)}
    assert left
    for layer in left.values():
        layer.activations = activations or layer.activations
    by_rank = [our_layers(model) for model in models]
    for name, first in by_rank[0].items():
        shards = [layers[name] for layers in by_rank]
        if isinstance(first, RoutedExperts):
            _check_experts(name, shards, left.pop(name))
        elif isinstance(first, RowParallelLinear):
            _check_rows(name, shards, left.pop(name))
        else:
            stem, dot, end = name.rpartition(".")
            parts = [left.pop(stem + dot + part) for part in _FUSED.get(end, [end])]
            _check_columns(name, shards, parts)
    assert not left
