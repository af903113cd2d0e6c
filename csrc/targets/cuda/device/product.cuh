// A linear layer on few rows. A block makes 16 rows of 8 columns, and its warps share the depth.

struct Product {
  const Element* left;
  const Element* weight;  // a row for each column of the result
  const Element* bias;    // or null
  Element* result;
  Int64 left_stride, weight_stride;
  int rows, depth, columns;
};

constexpr int kMostWarps = 16;
constexpr int kLoadsAtOnce = 4;

extern "C" __global__ void __launch_bounds__(32 * kMostWarps) product(const Product p) {
  after_earlier_kernels();
  const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const int row_tiles = (p.rows + 15) / 16;
  const int top = blockIdx.x % row_tiles * 16, leftmost = blockIdx.x / row_tiles * 8;
  const Element* weights = p.weight + min(leftmost + line, p.columns - 1) * p.weight_stride;
  const Element* inputs = p.left + (top + line) * p.left_stride;

  const int warps = blockDim.x / 32, step = 32 * warps;
  float sums[4] = {};
  for (int start = 32 * warp; start < p.depth; start += kLoadsAtOnce * step) {
    Pairs<4> right[kLoadsAtOnce] = {}, upper[kLoadsAtOnce] = {}, lower[kLoadsAtOnce] = {};
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) {
      const int k = start + i * step + 8 * quarter;
      if (k < p.depth) right[i] = load_pairs<4>(weights + k);
      if (k < p.depth && top + line < p.rows) upper[i] = load_pairs<4>(inputs + k);
      if (k < p.depth && top + line + 8 < p.rows) lower[i] = load_pairs<4>(inputs + 8 * p.left_stride + k);
    }
#pragma unroll
    for (int i = 0; i < kLoadsAtOnce; ++i) multiply_add(sums, upper[i], lower[i], right[i]);
  }

  __shared__ float parts[kMostWarps][16][8];
#pragma unroll
  for (int i = 0; i < 4; ++i) parts[warp][line + i / 2 * 8][2 * quarter + i % 2] = sums[i];
  __syncthreads();
  const int row = threadIdx.x / 8, column = threadIdx.x % 8;
  if (row >= 16 || top + row >= p.rows || leftmost + column >= p.columns) return;
  float sum = 0;
  for (int part = 0; part < warps; ++part) sum += parts[part][row][column];
  if (p.bias != nullptr) sum += ToFloat32(p.bias[leftmost + column]);
  p.result[Int64(top + row) * p.columns + leftmost + column] = rounded(sum);
}
