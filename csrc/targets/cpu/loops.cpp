#include "targets/cpu/loops.h"

#include <ATen/Version.h>

#include <string>

namespace torchtrace::kernels {

Loop find_loop(Op op, Type operands) {
  static const auto find = [] {
#ifdef TORCHTRACE_X86_LOOPS
    const std::string capability = at::get_cpu_capability();  // which honours ATEN_CPU_CAPABILITY
    if (capability == "AVX512") return find_avx512_loop;
    if (capability == "AVX2") return find_avx2_loop;
#endif
    return find_portable_loop;
  }();
#ifdef TORCHTRACE_X86_LOOPS
  // PyTorch's norms do without AVX-512, and the width of the vectors decides how they round.
  if (op == Op::Moments && find == find_avx512_loop) return find_avx2_loop(op, operands);
#endif
  return find(op, operands);
}

}  // namespace torchtrace::kernels
