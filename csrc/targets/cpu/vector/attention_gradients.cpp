// The backward pass of attention, in float32. As in the forward, vectors run along a panel of queries, whose
// weights are computed again from the scores and each query's logarithm of their total.
#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <atomic>
#include <cmath>

#include "targets/cpu/parallel.h"
#include "targets/cpu/scratch.h"
#include "targets/cpu/vector/heads.h"
#include "targets/cpu/vector/layers.h"

namespace torchtrace::kernels::CPU_CAPABILITY {
namespace {

class PanelGradients {
 public:
  static std::int64_t floats_needed(const Attention& attention) {
    return (3 * attention.keys + 2 * round_up(attention.width, kPanelWidth)) * kPanelWidth;
  }

  PanelGradients(const AttentionGradients& pass, float* memory)
      : pass_(pass),
        attention_(pass.attention),
        weights_(memory),
        slopes_(weights_ + attention_.keys * kPanelWidth),
        mask_(slopes_ + attention_.keys * kPanelWidth),
        columns_(mask_ + attention_.keys * kPanelWidth),
        rows_(columns_ + round_up(attention_.width, kPanelWidth) * kPanelWidth) {}

  // For one head of keys, and all the queries that share it. False unless its gradients are finite.
  bool run(std::int64_t batch, std::int64_t key_head) {
    for (const Heads* gradient : {&pass_.of_key, &pass_.of_value}) {
      for (std::int64_t key = 0; key < attention_.keys; ++key)
        std::fill_n(writable_row_of(*gradient, batch, key_head, key), attention_.width, 0.0F);
    }
    witness_ = Vector(0.0F);
    for (std::int64_t i = 0; i < attention_.heads_per_key; ++i) {
      for (std::int64_t piece = 0; piece < PanelSpan::count_in(attention_.queries); ++piece)
        run_panel(batch, key_head * attention_.heads_per_key + i, PanelSpan::of(attention_.queries, piece));
    }
    return !has_nan(witness_);
  }

 private:
  static float* writable_row_of(const Heads& heads, std::int64_t batch, std::int64_t head, std::int64_t row) {
    return const_cast<float*>(row_of<float>(heads, batch, head, row));
  }

  void run_panel(std::int64_t batch, std::int64_t head, PanelSpan span) {
    const Attention& attention = attention_;
    const std::int64_t width = attention.width;
    const std::int64_t key_head = head / attention.heads_per_key;
    const std::int64_t keys =
        attention.is_causal ? std::min(attention.keys, span.first + span.count) : attention.keys;
    const std::int64_t padded = span.vectors() * kLanes;
    const float* const key = row_of<float>(attention.key, batch, key_head, 0);
    const float* const query = row_of<float>(attention.query, batch, head, span.first);
    const float* const given = row_of<float>(pass_.of_result, batch, head, span.first);

    if (attention.mask.data != nullptr) {
      gather_columns(row_of<float>(attention.mask, batch, head, span.first), attention.mask.row_stride, span,
                     keys, mask_);
    }
    gather_columns(query, attention.query.row_stride, span, width, columns_);
    multiply({keys, width, padded, key, attention.key.row_stride, 1, columns_, weights_, kPanelWidth});
    gather_columns(given, pass_.of_result.row_stride, span, width, columns_);
    multiply({keys, width, padded, row_of<float>(attention.value, batch, key_head, 0),
              attention.value.row_stride, 1, columns_, slopes_, kPanelWidth});
    weigh(batch, head, span, keys);

    add_to_keys(pass_.of_value, batch, key_head, keys, weights_, given, pass_.of_result.row_stride,
                span.count);
    add_to_keys(pass_.of_key, batch, key_head, keys, slopes_, query, attention.query.row_stride, span.count);
    constexpr std::int64_t kKeysInASum = 256;
    for (std::int64_t j = 0; j < keys; j += kKeysInASum) {
      multiply({width, std::min(kKeysInASum, keys - j), padded, key + j * attention.key.row_stride, 1,
                attention.key.row_stride, slopes_ + j * kPanelWidth, columns_, kPanelWidth, j > 0});
    }
    transpose(columns_, kPanelWidth, writable_row_of(pass_.of_query, batch, head, span.first),
              pass_.of_query.row_stride, width, span.count);
  }

  // Turns the scores into weights, and the weights' gradients into those of the scores.
  void weigh(std::int64_t batch, std::int64_t head, PanelSpan span, std::int64_t keys) {
    const Attention& attention = attention_;
    std::array<float, kPanelWidth> logarithms{};
    std::array<float, kPanelWidth> means{};
    for (std::int64_t i = 0; i < span.count; ++i) {
      const float* const result = row_of<float>(attention.result, batch, head, span.first + i);
      const float* const given = row_of<float>(pass_.of_result, batch, head, span.first + i);
      Vector sum(0.0F);
      for (std::int64_t at = 0; at < attention.width; at += kLanes)
        sum = at::vec::fmadd(load_floats(result + at, attention.width - at),
                             load_floats(given + at, attention.width - at), sum);
      means[i] = total_of(sum);
      logarithms[i] = *row_of<float>(attention.log_totals, batch, head, span.first + i);
    }
    for (std::int64_t lane = 0; lane < span.count; lane += kLanes) {
      const Scoring scoring(attention, span.first + lane, mask_ + lane);
      const Vector logarithm = Vector::loadu(&logarithms[lane]);
      const Vector mean = Vector::loadu(&means[lane]);
      for (std::int64_t j = 0; j < keys; ++j) {
        const std::int64_t at = j * kPanelWidth + lane;
        const Vector weight = exponential(scoring(j, Vector::loadu(weights_ + at)) - logarithm);
        const Vector slope = weight * (Vector::loadu(slopes_ + at) - mean) * Vector(attention.scale);
        weight.store(weights_ + at);
        slope.store(slopes_ + at);
        witness_ = witness_ | (slope * Vector(0.0F));
      }
    }
  }

  // gradient[keys, width] += factors[keys, count] @ rows[count, width]
  void add_to_keys(const Heads& gradient, std::int64_t batch, std::int64_t head, std::int64_t keys,
                   const float* factors, const float* rows, std::int64_t stride, std::int64_t count) const {
    const std::int64_t width = attention_.width;
    pack_panels(rows, {.row_stride = stride, .column_stride = 1}, count, width, rows_);
    for (std::int64_t column = 0; column < width; column += kPanelWidth) {
      multiply({keys, count, std::min(kPanelWidth, width - column), factors, kPanelWidth, 1,
                rows_ + column * count, writable_row_of(gradient, batch, head, 0) + column,
                gradient.row_stride, true});
    }
  }

  const AttentionGradients& pass_;
  const Attention& attention_;
  float* weights_;  // a row for each key
  float* slopes_;   // likewise
  float* mask_;     // likewise
  float* columns_;  // a row for each place of the width
  float* rows_;
  Vector witness_;
};

}  // namespace

bool differentiate_attention(const AttentionGradients& pass) {
  const Attention& attention = pass.attention;
  const std::int64_t key_heads = attention.heads / attention.heads_per_key;
  const std::int64_t work =
      5 * attention.heads_per_key * attention.queries * attention.keys * attention.width;
  std::atomic<bool> is_finite = true;
  parallel_for(attention.batches * key_heads, kWorthAThread / work + 1,
               [&](std::int64_t begin, std::int64_t end) {
                 thread_local Scratch scratch;
                 const std::size_t bytes = PanelGradients::floats_needed(attention) * sizeof(float);
                 PanelGradients panels(pass, reinterpret_cast<float*>(scratch.at_least(bytes)));
                 for (std::int64_t index = begin; index < end; ++index) {
                   if (!panels.run(index / key_heads, index % key_heads)) is_finite = false;
                 }
               });
  return is_finite;
}

}  // namespace torchtrace::kernels::CPU_CAPABILITY
