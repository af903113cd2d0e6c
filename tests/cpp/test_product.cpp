#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <random>
#include <stdexcept>
#include <vector>

#include "targets/cpu/product.h"
// Last, for its CHECK.
#include "catch.h"

namespace torchtrace::kernels {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

struct Layout {
  std::int64_t rows, depth, columns;
  bool is_transposed = true;
  std::int64_t padding = 0;  // between the lines of each operand
  bool has_bias = true;
};

Product product_of(c10::ScalarType dtype, const Layout& layout) {
  const auto [rows, depth, columns, is_transposed, padding, has_bias] = layout;
  return {
      .dtype = dtype,
      .rows = rows,
      .depth = depth,
      .columns = columns,
      .left = {nullptr, depth + padding, 1},
      .right = is_transposed ? Matrix{nullptr, 1, depth + padding} : Matrix{nullptr, columns + padding, 1}};
}

// Wherever there is a kernel at all, it wins this one.
bool has_kernel() { return beats_library(product_of(c10::kHalf, {4, 512, 512})); }

// Random operands. Each ends with its last element and has NaN in its gaps, so that a stray read shows.
template <typename T>
class Example {
 public:
  explicit Example(const Layout& layout)
      : product_(product_of(c10::CppTypeToScalarType<T>::value, layout)),
        left_(random(product_.left, layout.rows, layout.depth)),
        right_(random(product_.right, layout.depth, layout.columns)),
        bias_(random({nullptr, 0, 1}, layout.has_bias, layout.columns)) {}

  T& left(std::int64_t row, std::int64_t k) { return left_[offset(product_.left, row, k)]; }
  T& right(std::int64_t k, std::int64_t column) { return right_[offset(product_.right, k, column)]; }
  T& bias(std::int64_t column) { return bias_[column]; }

  std::vector<T> result() {
    std::vector<T> result(product_.rows * product_.columns, T(kNan));
    product_.left.data = left_.data();
    product_.right.data = right_.data();
    product_.bias = bias_.empty() ? nullptr : bias_.data();
    product_.result = result.data();
    run(product_);
    return result;
  }

  // Elements that are further from float64's than one rounding to T and the error of a good float32 sum.
  int count_mistakes() {
    const std::vector<T> found = result();
    int mistakes = 0;
    for (std::int64_t row = 0; row < product_.rows; ++row) {
      for (std::int64_t column = 0; column < product_.columns; ++column) {
        double exact = bias_.empty() ? 0.0 : static_cast<double>(bias(column));
        double squares = exact * exact;
        for (std::int64_t k = 0; k < product_.depth; ++k) {
          const double term = static_cast<double>(left(row, k)) * static_cast<double>(right(k, column));
          exact += term;
          squares += term * term;
        }
        const double value = found[row * product_.columns + column];
        const double allowed = std::abs(exact) * static_cast<double>(std::numeric_limits<T>::epsilon()) / 2 +
                               std::sqrt(squares) * 4e-6 + 3e-8;
        if (std::isfinite(exact)) {
          mistakes += !(std::abs(value - exact) <= allowed);
        } else {
          mistakes += std::isnan(exact) ? !std::isnan(value) : value != exact;
        }
      }
    }
    return mistakes;
  }

 private:
  static std::int64_t offset(const Matrix& matrix, std::int64_t row, std::int64_t column) {
    return row * matrix.row_stride + column * matrix.column_stride;
  }

  std::vector<T> random(const Matrix& matrix, std::int64_t rows, std::int64_t columns) {
    if (rows == 0 || columns == 0) return {};
    std::vector<T> elements(offset(matrix, rows - 1, columns - 1) + 1, T(kNan));
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t column = 0; column < columns; ++column)
        elements[offset(matrix, row, column)] = T(static_cast<float>(generator_()) * 0x1p-31F - 1);
    }
    return elements;
  }

  std::mt19937 generator_{1};  // NOLINT(bugprone-random-generator-seed): a failure should repeat
  Product product_;
  std::vector<T> left_, right_, bias_;
};

// Calls check(example) for each dtype and each order of the weight.
template <typename Check>
void for_each_example(Layout layout, Check check) {
  if (!has_kernel()) return;
  for (const bool is_transposed : {true, false}) {
    layout.is_transposed = is_transposed;
    CAPTURE(layout.rows, layout.depth, layout.columns, layout.padding, layout.has_bias, is_transposed);
    check(Example<float>(layout));
    check(Example<c10::BFloat16>(layout));
    check(Example<c10::Half>(layout));
  }
}

void check_against_float64(const Layout& layout) {
  for_each_example(layout, [](auto example) { CHECK(example.count_mistakes() == 0); });
}

}  // namespace

TEST_CASE("a product is right for every remainder of a tile") {
  for (std::int64_t rows = 1; rows <= 13; ++rows) check_against_float64({rows, 35, 69});
  for (std::int64_t depth = 1; depth <= 33; ++depth) check_against_float64({7, depth, 5});
  for (std::int64_t columns = 1; columns <= 66; ++columns) check_against_float64({2, 19, columns});
}

TEST_CASE("a product is right across blocks, slices and threads") {
  check_against_float64({197, 17, 21});
  check_against_float64({3, 70, 1571});
  for (const std::int64_t depth : {1152, 1153}) check_against_float64({96, depth, 3});
  for (const std::int64_t rows : {1, 5, 17}) check_against_float64({rows, 3073, 7});
}

TEST_CASE("a product follows strides, and can do without a bias") {
  for (const std::int64_t padding : {1, 16}) {
    check_against_float64({.rows = 8, .depth = 77, .columns = 67, .padding = padding});
    check_against_float64({.rows = 1, .depth = 48, .columns = 64, .padding = padding, .has_bias = false});
  }
}

TEST_CASE("a product can be empty") {
  check_against_float64({0, 5, 5});
  check_against_float64({5, 5, 0});
  check_against_float64({5, 0, 5});
}

TEST_CASE("a product stays accurate over a long depth") { check_against_float64({2, 50001, 3}); }

TEST_CASE("NaN and infinity reach their own rows and columns of a product, and no others") {
  for_each_example({8, 37, 70}, [](auto example) {
    example.left(1, 36) = kInfinity;
    example.left(7, 0) = kNan;
    example.right(36, 2) = 0.0F;
    example.right(35, 69) = -kInfinity;
    example.right(0, 5) = kNan;
    example.bias(68) = kInfinity;
    CHECK(example.count_mistakes() == 0);
  });
}

TEST_CASE("a product has the same bits on any number of threads") {
  const Ref threads = evaluate("torch.get_num_threads()", "import torch");
  const Ref set_threads = evaluate("torch.set_num_threads", "import torch");
  for_each_example({100, 400, 150}, [&](auto example) {
    call_python(set_threads, evaluate("1"));
    const auto alone = example.result();
    call_python(set_threads, evaluate("3"));
    const auto shared = example.result();
    CHECK(std::memcmp(alone.data(), shared.data(), alone.size() * sizeof alone[0]) == 0);
  });
  call_python(set_threads, threads);
}

TEST_CASE("a product of a small weight is left to the library") {
  CHECK_FALSE(beats_library(product_of(c10::kFloat, {4, 128, 127})));
  CHECK_FALSE(beats_library(product_of(c10::kHalf, {4, 128, 127})));
  CHECK_FALSE(beats_library(product_of(c10::kFloat, {0, 512, 512})));
}

TEST_CASE("a product that the kernel can't do is refused") {
  std::vector products(3, product_of(c10::kFloat, {4, 512, 512}));
  products[0].dtype = c10::kDouble;
  products[1].left = {nullptr, 1, 4};
  products[2].right = {nullptr, 2, 1024};
  for (const Product& product : products) {
    CHECK_FALSE(beats_library(product));
    CHECK_THROWS_AS(run(product), std::logic_error);
  }
}

}  // namespace torchtrace::kernels
