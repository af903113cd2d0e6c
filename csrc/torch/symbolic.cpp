#include "torch/symbolic.h"

#include <functional>

#include "sizes/conditions.h"

namespace torchtrace {
namespace {

using c10::SymNode;

Size size_of(const SymNode& node);

// It is decided only when somebody asks, since many are computed and dropped.
class TruthNode final : public c10::SymNodeImpl {
 public:
  static SymNode of(std::function<bool()> decide) {
    return c10::make_intrusive<TruthNode>(std::move(decide));
  }
  explicit TruthNode(std::function<bool()> decide) : decide_(std::move(decide)) {}

  bool is_int() override { return false; }
  bool is_bool() override { return true; }
  bool is_float() override { return false; }
  bool has_hint() override { return true; }
  bool bool_() override { return decide_(); }
  bool guard_bool(const char* /*file*/, std::int64_t /*line*/) override { return decide_(); }
  std::string str() override { return "a comparison of sizes"; }

  SymNode clone() override { return of(decide_); }
  SymNode wrap_bool(bool value) override {
    return of([value] { return value; });
  }
  SymNode sym_not() override {
    return of([decide = decide_] { return !decide(); });
  }
  SymNode sym_and(const SymNode& other) override {
    return of([decide = decide_, other] { return decide() && other->bool_(); });
  }
  SymNode sym_or(const SymNode& other) override {
    return of([decide = decide_, other] { return decide() || other->bool_(); });
  }

 private:
  std::function<bool()> decide_;
};

class SizeNode final : public c10::SymNodeImpl {
 public:
  static SymNode of(const Size& size) { return c10::make_intrusive<SizeNode>(size); }
  explicit SizeNode(const Size& size) : size(size) {}

  bool is_int() override { return true; }
  bool is_bool() override { return false; }
  bool is_float() override { return false; }
  bool has_hint() override { return true; }
  bool is_constant() override { return size.is_constant(); }
  bool is_symbolic() override { return !size.is_constant(); }
  std::optional<std::int64_t> constant_int() override {
    return size.is_constant() ? std::optional(size.hint()) : std::nullopt;
  }
  std::int64_t int_() override { return fixed(size); }
  std::int64_t guard_int(const char* /*file*/, std::int64_t /*line*/) override { return fixed(size); }
  std::string str() override { return to_string(size); }

  SymNode clone() override { return of(size); }
  SymNode wrap_int(std::int64_t value) override { return of(value); }
  SymNode neg() override { return of(-size); }
  SymNode add(const SymNode& other) override { return of(size + size_of(other)); }
  SymNode sub(const SymNode& other) override { return of(size - size_of(other)); }
  SymNode mul(const SymNode& other) override { return of(size * size_of(other)); }
  SymNode floordiv(const SymNode& other) override { return of(size / size_of(other)); }
  SymNode mod(const SymNode& other) override { return of(size % size_of(other)); }
  SymNode sym_min(const SymNode& other) override { return of(combine(SizeOp::Min, size, size_of(other))); }
  SymNode sym_max(const SymNode& other) override { return of(combine(SizeOp::Max, size, size_of(other))); }

  SymNode eq(const SymNode& other) override { return compare(is_equal, size, size_of(other)); }
  SymNode ne(const SymNode& other) override { return eq(other)->sym_not(); }
  SymNode le(const SymNode& other) override { return compare(is_at_most, size, size_of(other)); }
  SymNode lt(const SymNode& other) override { return compare(is_less, size, size_of(other)); }
  SymNode ge(const SymNode& other) override { return compare(is_at_most, size_of(other), size); }
  SymNode gt(const SymNode& other) override { return compare(is_less, size_of(other), size); }

  // There are no symbolic floats, so the call is tried again with constants.
  SymNode sym_float() override { TORCH_CHECK(false, "a size is used as a float"); }

  const Size size;

 private:
  static SymNode compare(bool (*test)(const Size&, const Size&), const Size& left, const Size& right) {
    return TruthNode::of([=] { return test(left, right); });
  }
};

Size size_of(const SymNode& node) {
  if (const auto* ours = dynamic_cast<const SizeNode*>(node.get())) return ours->size;
  const std::optional<std::int64_t> constant = node->constant_int();
  TORCH_CHECK(constant, "the size ", node->str(), " belongs to another tracer");
  return *constant;
}

}  // namespace

c10::SymInt to_symint(const Size& size) {
  return size.is_constant() ? c10::SymInt(size.hint()) : c10::SymInt(SizeNode::of(size));
}

std::vector<c10::SymInt> to_symints(std::span<const Size> sizes) {
  std::vector<c10::SymInt> numbers;
  numbers.reserve(sizes.size());
  for (const Size& size : sizes) numbers.push_back(to_symint(size));
  return numbers;
}

Size to_size(const c10::SymInt& number) {
  return number.is_heap_allocated() ? size_of(number.toSymNode()) : number.as_int_unchecked();
}

Sizes to_sizes(c10::SymIntArrayRef numbers) {
  Sizes sizes;
  sizes.reserve(numbers.size());
  for (const c10::SymInt& number : numbers) sizes.push_back(to_size(number));
  return sizes;
}

Sizes sizes_in(const c10::IValue& list) {
  Sizes sizes;
  for (const c10::IValue& item : list.toListRef()) sizes.push_back(size_in(item));
  return sizes;
}

}  // namespace torchtrace
