#include "targets/cpu/processor.h"

#include <ATen/Context.h>
#include <ATen/Version.h>

#include <string>

#include "targets/cpu/vector/layers.h"

namespace torchtrace::kernels {

const Processor& this_processor() {
  static const Processor processor = [] {
    Processor found;
#ifdef TORCHTRACE_X86_LOOPS
    const std::string capability = at::get_cpu_capability();  // which honours ATEN_CPU_CAPABILITY
    found.has_avx512 = capability == "AVX512";
    if (found.has_avx512) found.layers = &AVX512::kLayers;
    if (capability == "AVX2") found.layers = &AVX2::kLayers;
    found.is_amd = __builtin_cpu_is("amd");
    found.has_slow_blas = found.is_amd && at::hasMKL();
    found.has_bfloat16 = __builtin_cpu_supports("avx512bf16");
#endif
    return found;
  }();
  return processor;
}

}  // namespace torchtrace::kernels
