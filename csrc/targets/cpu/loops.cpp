#include "targets/cpu/loops.h"

#include <ATen/Version.h>

#include <string>

namespace torchtrace::kernels {

namespace {

struct LoopTables {
  Loop (*single)(Op, Type);
  Loop (*pair)(const Pair&);
};

const LoopTables& loop_tables() {
  static const LoopTables tables = []() -> LoopTables {
#ifdef TORCHTRACE_X86_LOOPS
    const std::string capability = at::get_cpu_capability();  // which honours ATEN_CPU_CAPABILITY
    if (capability == "AVX512") return {find_avx512_loop, find_avx512_pair};
    if (capability == "AVX2") return {find_avx2_loop, find_avx2_pair};
#endif
    return {find_portable_loop, find_portable_pair};
  }();
  return tables;
}

}  // namespace

Loop find_loop(Op op, Type operands) {
#ifdef TORCHTRACE_X86_LOOPS
  // PyTorch's norms do without AVX-512, and the width of the vectors decides how they round.
  if (gives_moments(op) && loop_tables().single == find_avx512_loop) return find_avx2_loop(op, operands);
#endif
  return loop_tables().single(op, operands);
}

Loop find_loop(const Pair& pair) { return loop_tables().pair(pair); }

}  // namespace torchtrace::kernels
