// Lets the host's compiler take torchtrace's CUDA C++. It comes before each kernel's source.
#include "threads.h"

#define __global__
#define __launch_bounds__(threads)
#define __shared__ static
#define __CUDA_ARCH__ 800
#define blockIdx threads->block
#define threadIdx threads->thread
#define blockDim threads->count
#define memcpy __builtin_memcpy
#define fmaxf __builtin_fmaxf
#define __expf __builtin_expf

static const simulated_gpu::Threads* threads;

// The standard headers would take longer to compile than the kernel.
// clang-format off
#define UNARY(name) \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define BINARY(name, builtin) \
  inline float name(float x, float y) { return __builtin_##builtin##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##builtin(x, y); }
UNARY(fabs) UNARY(sqrt) UNARY(exp) UNARY(exp2) UNARY(expm1) UNARY(log) UNARY(log2) UNARY(log10) UNARY(log1p)
UNARY(sin) UNARY(cos) UNARY(tan) UNARY(tanh) UNARY(atan) UNARY(erf) UNARY(floor) UNARY(ceil) UNARY(nearbyint)
UNARY(trunc) BINARY(pow, pow) BINARY(atan2, atan2) BINARY(max, fmax) BINARY(min, fmin)
    // clang-format on

    inline float fma(float x, float y, float z) {
  return __builtin_fmaf(x, y, z);
}
inline double fma(double x, double y, double z) { return __builtin_fma(x, y, z); }

template <typename T>
T max(T x, T y) {
  return x < y ? y : x;
}

template <typename T>
T min(T x, T y) {
  return y < x ? y : x;
}

inline float __uint_as_float(unsigned bits) { return __builtin_bit_cast(float, bits); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned choices) {
  const unsigned long long bytes = low | static_cast<unsigned long long>(high) << 32;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (choices >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline void __syncthreads() { threads->wait_for_block(); }
inline void __syncwarp() { threads->offer("", 0); }

template <typename T>
T __shfl_xor_sync(unsigned /*lanes*/, T value, int distance) {
  memcpy(&value, threads->offer(&value, sizeof(T)).of_lane[threadIdx.x % 32 ^ distance], sizeof(T));
  return value;
}

// The compiler rewrites each `asm` as a call of one of these, with the instruction and its operands.

[[gnu::always_inline]] inline bool is_for_bfloat16(const char* instruction) {
  return __builtin_strstr(instruction, "bf16") != nullptr;
}

inline float widened(unsigned short bits, bool is_bfloat16) {
  return is_bfloat16 ? __uint_as_float(bits << 16) : static_cast<float>(__builtin_bit_cast(_Float16, bits));
}

inline void ptx(const char* /*cvt*/, float& result, unsigned short half) { result = widened(half, false); }

[[gnu::always_inline]] inline void ptx(const char* cvt, unsigned short& result, float x) {
  const unsigned bits = __float_as_uint(x);
  result = x != x                 ? 0x7fff
           : is_for_bfloat16(cvt) ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16
                                  : __builtin_bit_cast(unsigned short, static_cast<_Float16>(x));
}

// The fragments are laid out as PTX's manual says for mma.m16n8k16.
inline void ptx(const char* mma, float& c0, float& c1, float& c2, float& c3, unsigned a0, unsigned a1,
                unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  const unsigned own[] = {a0, a1, a2, a3, b0, b1};
  const auto& fragments = threads->offer(own, sizeof(own)).of_lane;
  const bool is_bfloat16 = is_for_bfloat16(mma);
  float* const sums[] = {&c0, &c1, &c2, &c3};
  for (int i = 0; i < 4; ++i) {
    const int row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
    for (int k = 0; k < 16; ++k) {
      const unsigned left = fragments[row % 8 * 4 + k % 8 / 2][row / 8 + k / 8 * 2];
      const unsigned right = fragments[column * 4 + k % 8 / 2][4 + k / 8];
      *sums[i] += widened(left >> k % 2 * 16, is_bfloat16) * widened(right >> k % 2 * 16, is_bfloat16);
    }
  }
}

template <auto kKernel>
struct Adapter;

template <typename... Parameters, void (*kKernel)(Parameters...)>
struct Adapter<kKernel> {
  static constexpr unsigned kArgumentBytes[] = {sizeof(Parameters)..., 0};

  static void run_thread(const simulated_gpu::Threads& all, void** arguments) {
    threads = &all;
    pass(arguments);
  }

  template <typename... Taken>
  static void pass(void** rest, Taken... taken) {
    if constexpr (sizeof...(Taken) == sizeof...(Parameters)) {
      kKernel(*static_cast<Parameters*>(taken)...);
    } else {
      pass(rest + 1, taken..., *rest);
    }
  }
};
