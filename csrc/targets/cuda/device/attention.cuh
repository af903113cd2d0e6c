// Attention over heads of `kWidth` elements, with no preparation for a new length.
//
// A warp takes 16 queries through the keys, 16 at a time, with a running softmax. The warps of a block either
// have queries of their own, or share the keys for the same queries. `Mask` is Bool or Element.

template <typename T>
struct Heads {
  T* data;
  Int64 batch_stride, head_stride, row_stride;

  T* of(int batch, int head) const { return data + batch * batch_stride + head * head_stride; }
};

struct Attention {
  Heads<const Element> query, key, value;
  Heads<const Mask> mask;  // its data may be null
  Heads<Element> result;
  Int64 mask_column_stride;
  int heads, heads_per_key, queries, keys;
  float scale, masked_score;
  bool is_causal, shares_keys;
};

constexpr int kWarps = 4;
constexpr int kTiles = kWidth / 8;  // of the result: a lane's column n of tile t is element n * kTiles + t

inline float minus_infinity() { return __uint_as_float(0xff800000); }

inline float bias_of(Bool is_kept, float masked_score) { return is_kept ? 0 : masked_score; }
inline float bias_of(Element bias, float /*masked_score*/) { return ToFloat32(bias); }

// exp(x - largest), and 0 while every score is masked.
inline float weight_of(float x, float largest) {
  return __expf(x - (largest == minus_infinity() ? 0 : largest));
}

// What a lane knows of its two rows.
struct Softmax {
  float largest[2] = {minus_infinity(), minus_infinity()};
  float total[2] = {};  // of this lane's weights
  float sums[kTiles][4] = {};

  void rescale(int half, float candidate) {
    const float raised = fmaxf(largest[half], candidate), factor = weight_of(largest[half], raised);
    largest[half] = raised;
    total[half] *= factor;
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile)
      sums[tile][2 * half] *= factor, sums[tile][2 * half + 1] *= factor;
  }

  // Turns the lane's scores, for two tiles of 8 keys, into weights.
  void weigh(float (&scores)[2][4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float own = fmaxf(fmaxf(scores[0][2 * half], scores[0][2 * half + 1]),
                              fmaxf(scores[1][2 * half], scores[1][2 * half + 1]));
      rescale(half, across_row<4>(own, [](float x, float y) { return fmaxf(x, y); }));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        float& score = scores[i / 2][2 * half + i % 2];
        total[half] += score = weight_of(score, largest[half]);
      }
    }
  }

  // `values` are the lane's elements of its four keys.
  void add(const float (&weights)[2][4], const Pairs<kTiles / 2> (&values)[4]) {
    const unsigned upper[] = {pair_of(weights[0][0], weights[0][1]), pair_of(weights[1][0], weights[1][1])};
    const unsigned lower[] = {pair_of(weights[0][2], weights[0][3]), pair_of(weights[1][2], weights[1][3])};
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      const int halves = tile % 2 == 0 ? 0x5410 : 0x7632;
      const unsigned right[] = {__byte_perm(values[0].at[tile / 2], values[1].at[tile / 2], halves),
                                __byte_perm(values[2].at[tile / 2], values[3].at[tile / 2], halves)};
      multiply_add(sums[tile], upper, lower, right);
    }
  }

  // Into the first warp's.
  void merge_warps() {
    __shared__ float shared[kWarps - 1][4 + 4 * kTiles][32];
    const int warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    if (warp > 0) {
#pragma unroll
      for (int i = 0; i < 4 + 4 * kTiles; ++i)
        shared[warp - 1][i][lane] = i < 2 ? largest[i % 2] : i < 4 ? total[i % 2] : sums[i / 4 - 1][i % 4];
    }
    __syncthreads();
    if (warp > 0) return;
    for (int other = 0; other < kWarps - 1; ++other) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        rescale(half, shared[other][half][lane]);
        const float factor = weight_of(shared[other][half][lane], largest[half]);
        total[half] += factor * shared[other][2 + half][lane];
#pragma unroll
        for (int i = 0; i < 2 * kTiles; ++i)
          sums[i / 2][2 * half + i % 2] += factor * shared[other][4 + i / 2 * 4 + 2 * half + i % 2][lane];
      }
    }
  }
};

extern "C" __global__ void __launch_bounds__(32 * kWarps) attention(const Attention a) {
  after_earlier_kernels();
  const int warp = threadIdx.x / 32, line = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
  const int per_block = a.shares_keys ? 16 : 16 * kWarps;
  const int blocks_per_head = (a.queries + per_block - 1) / per_block;
  const int head = blockIdx.x / blocks_per_head % a.heads, batch = blockIdx.x / blocks_per_head / a.heads;
  const int top = blockIdx.x % blocks_per_head * per_block + (a.shares_keys ? 0 : 16 * warp);
  if (top >= a.queries) return;

  // Rows and keys beyond the end repeat the last.
  const int rows[] = {min(top + line, a.queries - 1), min(top + line + 8, a.queries - 1)};
  const Element* keys = a.key.of(batch, head / a.heads_per_key) + 8 * quarter;
  const Element* values = a.value.of(batch, head / a.heads_per_key) + kTiles * line;
  const Mask* mask = a.mask.of(batch, head);
  Pairs<4> queries[2][kWidth / 32];
#pragma unroll
  for (int i = 0; i < kWidth / 16; ++i) {
    queries[i % 2][i / 2] =
        load_pairs<4>(a.query.of(batch, head) + rows[i % 2] * a.query.row_stride + i / 2 * 32 + 8 * quarter);
  }

  Softmax softmax;
  const int end = a.is_causal ? min(a.keys, top + 16) : a.keys;
  for (int first = a.shares_keys ? 16 * warp : 0; first < end; first += a.shares_keys ? 16 * kWarps : 16) {
    Pairs<kTiles / 2> own_values[4];
    float scores[2][4] = {};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int key = min(first + i / 2 * 8 + 2 * quarter + i % 2, end - 1);
      own_values[i] = load_pairs<kTiles / 2>(values + key * a.value.row_stride);
    }
#pragma unroll
    for (int i = 0; i < kWidth / 16; ++i) {
      const Element* key = keys + min(first + i % 2 * 8 + line, end - 1) * a.key.row_stride;
      multiply_add(scores[i % 2], queries[0][i / 2], queries[1][i / 2], load_pairs<4>(key + i / 2 * 32));
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int row = rows[i / 2 % 2], key = first + i / 4 * 8 + 2 * quarter + i % 2;
      float& score = scores[i / 4][i % 4];
      score *= a.scale;
      if (a.mask.data != nullptr)
        score +=
            bias_of(mask[row * a.mask.row_stride + min(key, end - 1) * a.mask_column_stride], a.masked_score);
      if (key >= end || (a.is_causal && key > row)) score = minus_infinity();
    }
    softmax.weigh(scores);
    softmax.add(scores, own_values);
  }

  if (a.shares_keys) softmax.merge_warps();
  if (a.shares_keys && warp > 0) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const float total = across_row<4>(softmax.total[half], [](float x, float y) { return x + y; });
    const float factor = total == 0 ? 0 : 1 / total;
    Pack<Element, 2 * kTiles> result;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i)
      result.at[i] = rounded(factor * softmax.sums[i % kTiles][2 * half + i / kTiles]);
    const int row = top + line + 8 * half;
    if (row < a.queries)
      store(a.result.of(batch, head) + row * a.result.row_stride + 2 * kTiles * quarter, 1, result);
  }
}
