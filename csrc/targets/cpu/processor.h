// What the choice between our kernels and LibTorch's goes by.
#pragma once

namespace torchtrace::kernels {

struct VectorLayers;

struct Processor {
  const VectorLayers* layers = nullptr;  // null without AVX2
  bool has_avx512 = false;
  bool is_amd = false;
  bool has_slow_blas = false;  // MKL, on a processor that it is not tuned for
  bool has_bfloat16 = false;   // avx512_bf16, which every processor with AMX has too
};

const Processor& this_processor();

}  // namespace torchtrace::kernels
