"""The named sets of shapes."""

Shape = tuple[int, int, int]  # (M, N, K)

# The shapes that GPU MODE's amd-mxfp4-mm ranks.
RANKED_SHAPES: list[Shape] = [
    (4, 2880, 512),
    (16, 2112, 7168),
    (32, 4096, 512),
    (32, 2880, 512),
    (64, 7168, 2048),
    (256, 3072, 1536),
]

# The other suites use the layers of a model of 70 billion parameters.
_HIDDEN, _INTERMEDIATE = 8192, 28672
_POWERS_OF_TWO = [1 << exponent for exponent in range(14)]
# Just past the edge of a tile, where a kernel's time is likely to jump.
_ODD_BATCHES = [17, 33, 65, 129, 257, 1552]

SUITES: dict[str, list[Shape]] = {
    "ranked": RANKED_SHAPES,
    "decode": [(m, n, _HIDDEN) for n in (_HIDDEN, _INTERMEDIATE) for m in (1, 16)],
    "prefill": [*((m, _HIDDEN, _HIDDEN) for m in (64, 256, 1024, 8192)), (4096, 4096, 4096)],
    "sweep": [(m, _HIDDEN, _HIDDEN) for m in sorted(_POWERS_OF_TWO + _ODD_BATCHES)],
}
