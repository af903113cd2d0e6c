// The layers' kernels, which are compiled once for each instruction set.
#pragma once

#include "targets/cpu/layers.h"
#include "targets/cpu/vector/product.h"

namespace torchtrace::kernels {

// Up to here, attention takes its queries one at a time.
inline constexpr std::int64_t kFewQueries = 3;
// Multiply-adds that are worth waking a thread for.
inline constexpr std::int64_t kWorthAThread = 1 << 19;

struct VectorLayers {
  void (*multiply)(const Product&, const ProductBlock&, ProductWorkspace&);
  void (*pack_weight)(const Product&, float*);
  void (*multiply_packed)(const Product&, const float*);
  void (*multiply_in_blocks)(const Product&);
  void (*convolve)(const Convolution&);
  void (*pool)(const MaxPool&);
  bool (*attend)(const Attention&);
  bool (*differentiate_attention)(const AttentionGradients&);
};

namespace AVX2 {
extern const VectorLayers kLayers;
}
namespace AVX512 {
extern const VectorLayers kLayers;
}

#ifdef CPU_CAPABILITY
namespace CPU_CAPABILITY {
void multiply(const Product& product, const ProductBlock& block, ProductWorkspace& workspace);
void pack_weight(const Product& product, float* packed);
void multiply_packed(const Product& product, const float* packed);
void multiply_in_blocks(const Product& product);
void convolve(const Convolution& convolution);
void convolve_depthwise(const Convolution& convolution);  // with strides of 1
void pool(const MaxPool& pool);
bool attend(const Attention& attention);
bool differentiate_attention(const AttentionGradients& pass);
}  // namespace CPU_CAPABILITY
#endif

}  // namespace torchtrace::kernels
