// A small product in float32, with any strides. A block makes 16 rows of 16 columns, one element to a thread.

// The rows of the left operand, or the columns of the right one.
struct Lines {
  const float* data;
  Int64 line_stride, depth_stride;
  int count;
};

struct Product {
  Lines left, right;
  const float* bias;  // or null
  float* result;
  int depth;
};

constexpr int kLines = 16;
constexpr int kThreads = kLines * kLines;
constexpr int kDepthAtOnce = 128;
using Tile = float[kLines][kDepthAtOnce + 1];  // so that neighbouring lines lie in different banks

// Neighbouring threads read neighbouring elements. What lies outside the operand is zero.
inline void load_tile(Tile& tile, const Lines& lines, int first_line, int start, int depth) {
  const bool is_along_depth = lines.depth_stride == 1;
#pragma unroll
  for (int round = 0; round < kLines * kDepthAtOnce / kThreads; ++round) {
    const int i = round * kThreads + threadIdx.x;
    const int line = is_along_depth ? i / kDepthAtOnce : i % kLines;
    const int k = is_along_depth ? i % kDepthAtOnce : i / kLines;
    const bool is_inside = first_line + line < lines.count && start + k < depth;
    tile[line][k] =
        is_inside ? lines.data[(first_line + line) * lines.line_stride + (start + k) * lines.depth_stride] : 0;
  }
}

extern "C" __global__ void __launch_bounds__(kThreads) float_product(const Product p) {
  after_earlier_kernels();
  const int row_tiles = (p.left.count + kLines - 1) / kLines;
  const int top = blockIdx.x % row_tiles * kLines, leftmost = blockIdx.x / row_tiles * kLines;
  const int row = threadIdx.x / kLines, column = threadIdx.x % kLines;

  __shared__ Tile left, right;
  float sums[4] = {};  // which don't wait for each other, and round less than one would
  for (int start = 0; start < p.depth; start += kDepthAtOnce) {
    load_tile(left, p.left, top, start, p.depth);
    load_tile(right, p.right, leftmost, start, p.depth);
    __syncthreads();
    for (int k = 0; k < min(kDepthAtOnce, p.depth - start); k += 4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[i] = MultiplyAdd(left[row][k + i], right[column][k + i], sums[i]);
    }
    __syncthreads();
  }

  if (top + row >= p.left.count || leftmost + column >= p.right.count) return;
  float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  if (p.bias != nullptr) sum += p.bias[leftmost + column];
  p.result[Int64(top + row) * p.right.count + leftmost + column] = sum;
}
