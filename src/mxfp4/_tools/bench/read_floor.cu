// Reads a buffer and does nothing else. It reads before it waits for its predecessor, which a
// product cannot, so no kernel that needs these bytes should beat it.
struct Operands {
  const uint4* words;
  unsigned long long count;
  unsigned* sink;
};

extern "C" __global__ void __launch_bounds__(THREADS) read_floor(Operands operands) {
  const unsigned long long first = 1ull * blockIdx.x * THREADS * THREAD_WORDS + threadIdx.x;
  unsigned folded = 0;
#pragma unroll
  for (int i = 0; i < THREAD_WORDS; ++i) {
    const unsigned long long index = first + i * THREADS;
    const uint4 word = index < operands.count ? __ldcg(operands.words + index) : uint4{};
    folded ^= word.x ^ word.y ^ word.z ^ word.w;
  }
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
  // Hardly ever true, but the compiler cannot drop the loads.
  if (folded == 0x9E3779B9) *operands.sink = folded;
}
