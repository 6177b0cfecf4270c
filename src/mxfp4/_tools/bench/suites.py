"""The named sets of shapes."""

import math
from typing import NamedTuple

from mxfp4._core.experts import SwiGLU

Shape = tuple[int, int, int]  # (M, N, K)


class MoeShape(NamedTuple):
    tokens: int
    layer: str  # in MOE_LAYERS
    routing: str  # "uniform" or "skewed"


Case = Shape | MoeShape


def shape_label(shape: Case | None) -> str:
    if isinstance(shape, MoeShape):
        return f"{shape.tokens} on {shape.layer}, {shape.routing}"
    return "x".join(map(str, shape)) if shape else "geomean"


# The shapes that GPU MODE's amd-mxfp4-mm ranks.
RANKED_SHAPES: list[Shape] = [
    (4, 2880, 512),
    (16, 2112, 7168),
    (32, 4096, 512),
    (32, 2880, 512),
    (64, 7168, 2048),
    (256, 3072, 1536),
]

# The decode, prefill and sweep suites use the layers of a model of 70 billion parameters.
_HIDDEN, _INTERMEDIATE = 8192, 28672
_POWERS_OF_TWO = [1 << exponent for exponent in range(14)]
# Just past the edge of a tile, where a kernel's time is likely to jump.
_ODD_BATCHES = [17, 33, 65, 129, 257, 1552]


def _attention(hidden: int, heads: int, kv_heads: int, head_size: int) -> list[tuple[int, int]]:
    """(N, K) of the fused query, key and value projection, and of the output projection."""
    return [((heads + 2 * kv_heads) * head_size, hidden), (hidden, heads * head_size)]


def _mlp(hidden: int, intermediate: int) -> list[tuple[int, int]]:
    """(N, K) of the fused gate and up projection, and of the down projection."""
    return [(2 * intermediate, hidden), (hidden, intermediate)]


_RANKS = 8
_LAYERS = [
    # Llama-3-8B
    *_attention(4096, heads=32, kv_heads=8, head_size=128),
    *_mlp(4096, 14336),
    # Qwen3-32B
    *_attention(5120, heads=64, kv_heads=8, head_size=128),
    *_mlp(5120, 25600),
    # One rank of Llama-3-70B under tensor parallelism
    *_attention(_HIDDEN, heads=64 // _RANKS, kv_heads=8 // _RANKS, head_size=128),
    *_mlp(_HIDDEN, _INTERMEDIATE // _RANKS),
    # gpt-oss, whose MLPs are experts
    *_attention(2880, heads=64, kv_heads=8, head_size=64),
]
# A server's batches seldom fill whole tiles.
_SERVED_BATCHES = [1, 24, 96, 160, 288, 544, 1100, 2200]

SUITES: dict[str, list[Shape]] = {
    "ranked": RANKED_SHAPES,
    "decode": [(m, n, _HIDDEN) for n in (_HIDDEN, _INTERMEDIATE) for m in (1, 16)],
    "prefill": [*((m, _HIDDEN, _HIDDEN) for m in (64, 256, 1024, 8192)), (4096, 4096, 4096)],
    "sweep": [(m, _HIDDEN, _HIDDEN) for m in sorted(_POWERS_OF_TWO + _ODD_BATCHES)],
    "layers": [(m, n, k) for n, k in _LAYERS for m in _SERVED_BATCHES],
}


class MoeLayer(NamedTuple):
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    is_gpt_oss: bool = False  # with its biases and its gate

    @property
    def shapes(self) -> tuple[tuple[int, int, int], ...]:
        """Of gate_up and down."""
        count, _, hidden, intermediate, _ = self
        return (count, 2 * intermediate, hidden), (count, hidden, intermediate)

    @property
    def glu(self) -> SwiGLU:
        return SwiGLU(alpha=1.702, limit=7.0, up_offset=1.0) if self.is_gpt_oss else SwiGLU()


MOE_LAYERS = {
    "gpt-oss-20b": MoeLayer(32, 4, 2880, 2880, is_gpt_oss=True),
    "gpt-oss-120b": MoeLayer(128, 4, 2880, 2880, is_gpt_oss=True),
    "Qwen3-30B-A3B": MoeLayer(128, 8, 2048, 768),
    "DeepSeek-R1/8": MoeLayer(256, 8, 7168, 2048 // _RANKS),
}
_MOE_CPU_BATCHES = [1, 8, 32, 128]
_MOE_GPU_BATCHES = [*_MOE_CPU_BATCHES, 1024, 8192]


def moe_suite(is_cpu: bool) -> list[MoeShape]:
    return [
        MoeShape(tokens, layer, routing)
        for routing in ("uniform", "skewed")
        for layer in MOE_LAYERS
        for tokens in (_MOE_CPU_BATCHES if is_cpu else _MOE_GPU_BATCHES)
    ]


def operations(shape: Case) -> int:
    """Multiplications and additions."""
    if not isinstance(shape, MoeShape):
        return 2 * math.prod(shape)
    layer = MOE_LAYERS[shape.layer]
    return 2 * shape.tokens * layer.top_k * 3 * layer.hidden * layer.intermediate
