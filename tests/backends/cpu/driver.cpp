// Runs the kernels without Python, so that they can be sanitized or emulated.
//
// Standard input holds cases: a Case, then five buffers, each after its size. For each case it
// writes the product, and then the codes and scales of x if x is floats. Every buffer has an
// allocation of exactly its own size, so that AddressSanitizer sees any overrun. A Case with no
// rows announces a call on experts instead.
#include <cstdio>
#include <vector>

#include "features.cpp"
#include "library.cpp"

struct Case {
  i64 threads, m, n, blocks;
  Type x_type, out_type, bias_type;
  i64 rule_carry, rotate, shuffled;
  Mode mode;
};

using Bytes = std::vector<u8>;

static Bytes read_buffer() {
  i64 size;
  if (std::fread(&size, sizeof size, 1, stdin) != 1) std::abort();
  Bytes bytes(size);
  if (size && std::fread(bytes.data(), size, 1, stdin) != 1) std::abort();
  return bytes;
}

static void write_buffer(const Bytes& bytes) { std::fwrite(bytes.data(), bytes.size(), 1, stdout); }

// A call on experts is the bytes of its MoeOperands, and then a buffer for each address in them.
static bool run_experts(i64 threads) {
  MoeOperands call = load<MoeOperands>(read_buffer().data());
  call.pool = {nullptr, threads};
  std::vector<Bytes> buffers;
  for (const u8** address :
       {&call.x.data, &call.picks.ids, &call.picks.weights, &call.gate_up.first.codes,
        &call.gate_up.first.scales, &call.gate_up.bias, &call.down.first.codes,
        &call.down.first.scales, &call.down.bias}) {
    *address = buffers.emplace_back(read_buffer()).data();
  }
  Bytes out = read_buffer();
  call.out = out.data();
  const bool had_memory = mxfp4_moe(&call);
  write_buffer(out);
  return had_memory;
}

int main() {
  runs_amx();  // for the permission that it asks
  for (Case c; std::fread(&c, sizeof c, 1, stdin) == 1;) {
    if (c.m == 0) {
      if (!run_experts(c.threads)) return 1;
      continue;
    }
    const Bytes values = read_buffer(), x_scales = read_buffer();
    const Bytes codes = read_buffer(), scales = read_buffer(), bias = read_buffer();
    const ThreadPool pool{nullptr, c.threads};
    const i64 row_bytes = values.size() / c.m;
    const Activations x{values.data(), x_scales.data(), row_bytes,    c.m,
                        c.blocks,      c.x_type,        c.rule_carry, c.rotate};

    Bytes out(c.m * c.n * float_bytes(c.out_type));
    const MultiplyOperands product{pool,
                                   x,
                                   {codes.data(), scales.data(), c.n, c.shuffled},
                                   {out.data(), c.out_type, bias.data(), c.bias_type},
                                   c.mode};
    if (!mxfp4_multiply(&product)) return 1;
    write_buffer(out);
    if (c.x_type == Type::kMxfp4) continue;

    Bytes new_codes(c.m * c.blocks * kBlockBytes), new_scales(c.m * c.blocks);
    const QuantizeOperands quantization{pool, x, new_codes.data(), new_scales.data()};
    mxfp4_quantize(&quantization);
    write_buffer(new_codes);
    write_buffer(new_scales);
  }
}
