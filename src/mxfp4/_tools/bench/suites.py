"""The named sets of shapes."""

Shape = tuple[int, int, int]  # (M, N, K)


def shape_label(shape: Shape | None) -> str:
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
