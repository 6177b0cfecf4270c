"""The MI355X, as AMD's documents give it, and the units of kernels/shuffled.hpp."""

COMPUTE_UNITS = 256
CLOCK_MHZ = 2400
HBM_BYTES_PER_US = 8e6

# Of one compute unit:
LDS_BYTES = 160 * 1024
SIMDS = 4

# Of one SIMD:
LANES = 64
VECTOR_INSTRUCTION_CYCLES = 4
REGISTERS = 512  # for each lane, half of them for sums alone

MFMA_ROWS = 16
PAIR_ROWS = 32  # two MFMA tiles, whose scales are interleaved
K_BLOCK = 128
K_TILE = 256
VECTOR_VALUES = 8  # what a lane quantises at a time
# The codes and scales of one k-tile of one row.
K_TILE_BYTES = 136
