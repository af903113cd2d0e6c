// What every kernel starts with: element types, the primitive operations, and moving packs of elements.
// NVRTC compiles it, with no header at all.

using Int64 = long long;
using UInt64 = unsigned long long;
using Bool = unsigned char;
using Float32 = float;
using Float64 = double;
using UInt8 = unsigned char;
using Int8 = signed char;
using Int16 = short;
using Int32 = int;
struct Float16 {
  unsigned short bits;
};
struct BFloat16 {
  unsigned short bits;
};

// It must come before any use of memory, since the kernel before this one may still be running.
inline void after_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <typename T>
T from_bits(UInt64 bits) {
  T value;
  memcpy(&value, &bits, sizeof(T));
  return value;
}

// Each is named as its Op.
// clang-format off
template <typename T> T Copy(T x) { return x; }
template <typename T> T Neg(T x) { return -x; }
template <typename T> T Abs(T x) { return fabs(x); }
template <typename T> T Sqrt(T x) { return sqrt(x); }
template <typename T> T Exp(T x) { return exp(x); }
template <typename T> T Exp2(T x) { return exp2(x); }
template <typename T> T Expm1(T x) { return expm1(x); }
template <typename T> T Log(T x) { return log(x); }
template <typename T> T Log2(T x) { return log2(x); }
template <typename T> T Log10(T x) { return log10(x); }
template <typename T> T Log1p(T x) { return log1p(x); }
template <typename T> T Sin(T x) { return sin(x); }
template <typename T> T Cos(T x) { return cos(x); }
template <typename T> T Tan(T x) { return tan(x); }
template <typename T> T Tanh(T x) { return tanh(x); }
template <typename T> T Atan(T x) { return atan(x); }
template <typename T> T Erf(T x) { return erf(x); }
template <typename T> T Sigmoid(T x) { return T(1) / (T(1) + exp(-x)); }
template <typename T> T Silu(T x) { return x / (T(1) + exp(-x)); }
template <typename T> T Gelu(T x) { return x * T(0.5) * (T(1) + erf(x * T(0.70710678118654752))); }
template <typename T> T GeluTanh(T x) {
  return T(0.5) * x * (T(1) + tanh(T(0.79788456080286536) * fma(T(0.044715), x * x * x, x)));
}
template <typename T> T Floor(T x) { return floor(x); }
template <typename T> T Ceil(T x) { return ceil(x); }
template <typename T> T Round(T x) { return nearbyint(x); }
template <typename T> T Trunc(T x) { return trunc(x); }
template <typename T> T Add(T x, T y) { return x + y; }
template <typename T> T Sub(T x, T y) { return x - y; }
template <typename T> T Mul(T x, T y) { return x * y; }
template <typename T> T Div(T x, T y) { return x / y; }
template <typename T> T Pow(T x, T y) { return pow(x, y); }
template <typename T> T Atan2(T x, T y) { return atan2(x, y); }
template <typename T> T Maximum(T x, T y) { return x != x ? x : y != y ? y : max(x, y); }
template <typename T> T Minimum(T x, T y) { return x != x ? x : y != y ? y : min(x, y); }
template <typename T> T AtLeast(T x, T bound) { return x != x ? x : max(x, bound); }
template <typename T> T AtMost(T x, T bound) { return x != x ? x : min(x, bound); }
template <typename T> T And(T x, T y) { return x & y; }
template <typename T> T Or(T x, T y) { return x | y; }
template <typename T> T Xor(T x, T y) { return x ^ y; }
template <typename T> T MultiplyAdd(T x, T y, T z) { return fma(x, y, z); }
template <typename T> T Where(Bool is_x, T x, T y) { return is_x ? x : y; }
template <typename T> Bool Equal(T x, T y) { return x == y; }
template <typename T> Bool NotEqual(T x, T y) { return x != y; }
template <typename T> Bool Less(T x, T y) { return x < y; }
template <typename T> Bool LessEqual(T x, T y) { return x <= y; }
template <typename T> Bool ToBool(T x) { return x != 0; }
template <typename T> Int64 ToInt64(T x) { return Int64(x); }
template <typename T> Float32 ToFloat32(T x) { return Float32(x); }
template <typename T> Float64 ToFloat64(T x) { return Float64(x); }
template <typename T> UInt8 ToUInt8(T x) { return UInt8(Int64(x)); }
template <typename T> Int8 ToInt8(T x) { return Int8(x); }
template <typename T> Int16 ToInt16(T x) { return Int16(x); }
template <typename T> Int32 ToInt32(T x) { return Int32(x); }

// Integers wrap around.
inline Int64 Neg(Int64 x) { return -UInt64(x); }
inline Int64 Abs(Int64 x) { return x < 0 ? Neg(x) : x; }
inline Int64 Add(Int64 x, Int64 y) { return UInt64(x) + UInt64(y); }
inline Int64 Sub(Int64 x, Int64 y) { return UInt64(x) - UInt64(y); }
inline Int64 Mul(Int64 x, Int64 y) { return UInt64(x) * UInt64(y); }
inline Int64 MultiplyAdd(Int64 x, Int64 y, Int64 z) { return Add(Mul(x, y), z); }
// clang-format on

inline Float32 ToFloat32(BFloat16 x) { return __uint_as_float(unsigned(x.bits) << 16); }

inline Float32 ToFloat32(Float16 x) {
  Float32 result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}

inline Float16 ToFloat16(Float32 x) {
  Float16 result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
}

inline BFloat16 ToBFloat16(Float32 x) {
  BFloat16 result;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
#else
  const unsigned bits = __float_as_uint(x);
  result.bits = x != x ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
  return result;
}

template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T at[kCount];
};

// Only the run can tell whether an address is aligned, since a caller's tensor may start anywhere.
template <int kCount, typename T, typename Stride>
bool is_whole_pack(const T* first, Stride stride) {
  return kCount == 1 || (stride == 1 && reinterpret_cast<UInt64>(first) % alignof(Pack<T, kCount>) == 0);
}

template <int kCount, typename T, typename Stride>
Pack<T, kCount> load(const T* first, Stride stride) {
  if (is_whole_pack<kCount>(first, stride)) return *reinterpret_cast<const Pack<T, kCount>*>(first);
  Pack<T, kCount> pack;
#pragma unroll
  for (int k = 0; k < kCount; ++k) pack.at[k] = first[k * stride];
  return pack;
}

template <int kCount, typename T, typename Stride>
void store(T* first, Stride stride, const Pack<T, kCount>& pack) {
  if (is_whole_pack<kCount>(first, stride)) {
    *reinterpret_cast<Pack<T, kCount>*>(first) = pack;
    return;
  }
#pragma unroll
  for (int k = 0; k < kCount; ++k) first[k * stride] = pack.at[k];
}

// Gives each of a row's threads the same result. They are part of a warp, or else the whole block.
template <int kThreads, typename T, typename Combine>
T across_row(T value, Combine combine) {
  for (int distance = (kThreads < 32 ? kThreads : 32) / 2; distance > 0; distance /= 2)
    value = combine(value, T(__shfl_xor_sync(~0u, +value, distance)));
  if constexpr (kThreads > 32) {
    __shared__ T of_warps[kThreads / 32];
    __syncthreads();
    if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = value;
    __syncthreads();
    value = of_warps[0];
    for (int warp = 1; warp < kThreads / 32; ++warp) value = combine(value, of_warps[warp]);
  }
  return value;
}
