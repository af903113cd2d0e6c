// Loops that do two arithmetic operations in one pass. Like loops.cpp, it is compiled for each instruction
// set, but without contraction: each operation must round by itself, as in eager.
#include <functional>

#include "targets/cpu/vector/pointwise.h"

namespace torchtrace::kernels {
namespace {

using namespace CPU_CAPABILITY;

template <typename T, typename First>
Loop followed_by(Op second, bool is_on_right) {
  using V = at::vec::Vectorized<T>;
  if (second == Op::Add) return vector_loop<T, 3>([](V x, V y, V z) { return First()(x, y) + z; });
  if (second == Op::Mul) return vector_loop<T, 3>([](V x, V y, V z) { return First()(x, y) * z; });
  if (second != Op::Sub) return nullptr;
  return is_on_right ? vector_loop<T, 3>([](V x, V y, V z) { return z - First()(x, y); })
                     : vector_loop<T, 3>([](V x, V y, V z) { return First()(x, y) - z; });
}

template <typename T>
Loop pair_for(const Pair& pair) {
  switch (pair.first) {
    case Op::Add: return followed_by<T, std::plus<>>(pair.second, pair.is_on_right);
    case Op::Sub: return followed_by<T, std::minus<>>(pair.second, pair.is_on_right);
    case Op::Mul: return followed_by<T, std::multiplies<>>(pair.second, pair.is_on_right);
    default: return nullptr;
  }
}

}  // namespace

Loop FIND_PAIR(const Pair& pair) {
  if (pair.type == Type::Float32) return pair_for<float>(pair);
  return pair.type == Type::Float64 ? pair_for<double>(pair) : nullptr;
}

}  // namespace torchtrace::kernels
