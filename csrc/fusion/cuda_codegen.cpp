// A thread works on a pack of neighbouring elements. With reductions, the threads of a row make one pass over
// it for each, computing afresh what that needs, and store only in a last pass. So a row may have any length.
#include "fusion/cuda_codegen.h"

#include <c10/util/StringUtil.h>

#include <algorithm>
#include <bit>
#include <cctype>
#include <limits>
#include <map>

#include "torch/cuda_driver.h"

namespace torchtrace::fusion {
namespace {

using c10::str;

// The names that device/elements.cuh has for them.
constexpr const char* kTypeNames[] = {"Bool", "Int64", "Float32", "Float64", "UInt8",
                                      "Int8", "Int16", "Int32",   "Float16", "BFloat16"};
const char* name_of(Type type) { return kTypeNames[static_cast<int>(type)]; }

const char* name_of(Op op) {
  // clang-format off
  constexpr const char* kNames[] = {
      "Copy", "Neg", "Abs", "Sqrt", "Exp", "Exp2", "Expm1", "Log", "Log2", "Log10", "Log1p", "Sin", "Cos", "Tan",
      "Tanh", "Atan", "Erf", "Sigmoid", "Silu", "Gelu", "GeluTanh", "Gelu", "Floor", "Ceil", "Round", "Trunc",
      "Add", "Sub", "Mul", "Div", "Pow", "Atan2", "Maximum", "Minimum", "And", "Or", "Xor", "AtLeast", "AtMost",
      "MultiplyAdd", "Where", "Equal", "NotEqual", "Less", "LessEqual",
      "ToBool", "ToInt64", "ToFloat32", "ToFloat64", "ToUInt8", "ToInt8", "ToInt16", "ToInt32", "ToFloat16",
      "ToBFloat16",
      "Add", "Maximum", "Minimum", "Add"};  // what the reductions combine with
  // clang-format on
  static_assert(std::size(kNames) == static_cast<std::size_t>(Op::RunningSum) + 1);
  TORCH_INTERNAL_ASSERT(op <= Op::RunningSum);
  return kNames[static_cast<int>(op)];
}

std::string literal(Type type, std::uint64_t bits) {
  return str("from_bits<", name_of(type), ">(", bits, "ull)");
}

std::string start_of_reduction(Op op, Type type) {
  if (op != Op::Max && op != Op::Min) return literal(type, 0);
  const bool is_max = op == Op::Max;
  if (type == Type::Bool) return literal(type, is_max ? 0 : 1);
  if (type == Type::Int64) return literal(type, (std::uint64_t{1} << 63) - (is_max ? 0 : 1));
  return str(is_max ? "-" : "", name_of(type), "(__uint_as_float(0x7f800000))");
}

// As in "fused_mul_add", for "fused(mul, add)".
std::string identifier_for(const std::string& title) {
  constexpr std::size_t kLongest = 80;
  std::string name;
  for (const char letter : title.substr(0, kLongest)) {
    if (std::isalnum(static_cast<unsigned char>(letter)) != 0) name += letter;
    if (letter == '(' || letter == ',') name += '_';
  }
  return name;
}

bool is_multiple(const Size& size, std::int64_t factor) {
  return size.is_constant() ? size.hint() % factor == 0 : size % factor == 0;
}

// Its name. It is added to the list if it is new.
template <typename Item>
std::string parameter(const char* prefix, std::vector<Item>& items, const Item& item) {
  const auto position = std::ranges::find(items, item) - items.begin();
  if (position == std::ssize(items)) items.push_back(item);
  return str(prefix, position);
}

std::string parameters_of(const cuda::GeneratedKernel& kernel, const std::vector<Buffer>& buffers) {
  const auto type_in = [&](BufferId buffer) { return name_of(*type_of(buffers[buffer].dtype)); };
  std::string text;
  for (std::size_t i = 0; i < kernel.tensors.size(); ++i)
    text += str(type_in(kernel.tensors[i]), "* tensor", i, ", ");
  for (std::size_t i = 0; i < kernel.numbers.size(); ++i)
    text += str(type_in(kernel.numbers[i]), " number", i, ", ");
  for (std::size_t i = 0; i < kernel.sizes.size(); ++i) text += str(i > 0 ? ", " : "", "Int64 size", i);
  for (std::size_t i = 1; i < kernel.parts.size(); ++i) text += str(", Int64 start", i);
  return text;
}

class CudaGenerator {
 public:
  CudaGenerator(const Group& group, const std::vector<Buffer>& buffers, const std::vector<bool>& is_stored)
      : group_(group), buffers_(buffers), has_rows_(group.row_length != 1) {
    std::map<BufferId, Store> last_writes;
    for (const auto& [primitive, is_per_row] : group.members) {
      const int value = made_[primitive.result] = add(primitive, is_per_row);
      last_writes[primitive.result] = {value, primitive.result, primitive.result_access};
    }
    for (const auto& [buffer, store] : last_writes) {
      if (is_stored[buffer]) stores_.push_back(store);
    }
    std::ranges::sort(stores_, {}, &Store::value);
  }

  // Its code is a function `run`, which takes the block's number before the kernel's parameters.
  cuda::GeneratedKernel finish() {
    kernel_.sizes = {has_rows_ ? group_.count / group_.row_length : group_.count};
    choose_pack();
    const std::string body = has_rows_ ? body_for_rows() : body_for_elements();
    kernel_.parts = {{0, per_block_}};
    kernel_.code.text =
        str("using Index = ", fits_32_bits() ? "unsigned" : "Int64", ";\nconstexpr int kPack = ", pack_,
            ";\ninline void run(unsigned block, ", parameters_of(kernel_, buffers_), ") {\n", body, "}\n");
    return std::move(kernel_);
  }

 private:
  struct Value {
    enum class Kind : std::uint8_t { Given, Load, Iota, Compute, Reduce };
    Kind kind;
    Type type;
    bool is_per_row;  // which a Given is taken to be
    std::string text{};
    BufferId buffer = -1;
    Access access{};
    Op op{};
    std::vector<int> operands{};
  };
  using Kind = Value::Kind;

  struct Store {
    int value;
    BufferId buffer;
    Access access;
  };

  Type type_in(BufferId buffer) const { return *type_of(buffers_[buffer].dtype); }

  int emit(Value value) {
    values_.push_back(std::move(value));
    return static_cast<int>(values_.size()) - 1;
  }

  int value_of(const Source& source, Type type, bool is_per_row) {
    if (source.buffer < 0) return emit({Kind::Given, type, true, literal(type, source.bits)});
    if (const auto found = made_.find(source.buffer); found != made_.end()) return found->second;
    if (buffers_[source.buffer].kind == Buffer::Kind::Number)
      return emit({Kind::Given, type, true, parameter("number", kernel_.numbers, source.buffer)});
    const auto earlier = std::ranges::find_if(values_, [&](const Value& other) {
      return other.buffer == source.buffer && other.is_per_row == is_per_row && other.access == source.access;
    });
    if (earlier != values_.end()) return static_cast<int>(earlier - values_.begin());
    return emit({Kind::Load, type, is_per_row, "", source.buffer, source.access});
  }

  int add(const Primitive& primitive, bool is_per_row) {
    if (primitive.op == Op::Iota)
      return emit({Kind::Iota, Type::Int64, is_per_row, "", -1, primitive.sources[0].access});
    Value value{.kind = primitive.is_reduction() ? Kind::Reduce : Kind::Compute,
                .type = type_in(primitive.result),
                .is_per_row = is_per_row || primitive.is_reduction(),
                .op = primitive.op};
    for (const Source& source : primitive.sources) {
      const bool is_condition = primitive.op == Op::Where && value.operands.empty();
      value.operands.push_back(
          value_of(source, is_condition ? Type::Bool : primitive.operand_type, is_per_row));
    }
    return emit(std::move(value));
  }

  // No pack may span two runs of an access, or two rows. All the packs of a thread are in registers at once.
  void choose_pack() {
    constexpr std::int64_t kPackBytes = 16;
    constexpr std::int64_t kEnoughThreads = 1 << 15;
    constexpr std::int64_t kRegisterBytes = 384;
    std::int64_t narrowest = 8;
    std::int64_t bytes = 0;  // of one element of each
    Sizes lengths;
    if (has_rows_ || !cuda::is_preview_on()) lengths.push_back(has_rows_ ? group_.row_length : group_.count);
    const auto include = [&](const Value& value, const Access& access) {
      if (value.is_per_row || access.runs.empty()) return;
      narrowest = std::min(narrowest, size_of(value.type));
      bytes += size_of(value.type);
      if (access.runs.size() > 1) lengths.push_back(access.runs[0].size);
    };
    for (const Value& value : values_) include(value, value.access);
    for (const Store& store : stores_) include(values_[store.value], store.access);
    pack_ = std::min<std::int64_t>(kPackBytes / narrowest, 8);
    const bool is_small = !has_rows_ && group_.count.is_constant() && group_.count.hint() <= kEnoughThreads;
    while (pack_ > 1 && (is_small || pack_ * bytes > kRegisterBytes ||
                         !std::ranges::all_of(lengths, [&](const Size& n) { return is_multiple(n, pack_); })))
      pack_ /= 2;
  }

  bool fits_32_bits() const {
    const auto fits = [](const Size& count) { return is_at_most(count, std::numeric_limits<int>::max()); };
    return fits(group_.count) && std::ranges::all_of(kernel_.tensors, [&](BufferId buffer) {
             return fits(buffers_[buffer].extent);
           });
  }

  std::string spell(const Size& size, const char* type = "Index") {
    return str(type, "(",
               size.is_constant() ? str(size.hint(), "ll") : parameter("size", kernel_.sizes, size), ")");
  }

  std::string offset_at(const Access& access, std::string index, const char* type = "Index") {
    std::string text = spell(access.offset, type);
    for (const auto& run : access.runs) {
      const bool is_outermost = &run == &access.runs.back();
      if (run.stride != 0)
        text +=
            str(" + ", index, is_outermost ? "" : " % " + spell(run.size), " * ", spell(run.stride, type));
      if (!is_outermost) index += " / " + spell(run.size);
    }
    return text;
  }

  std::string address_at(BufferId buffer, const Access& access, const char* index) {
    const std::string tensor = parameter("tensor", kernel_.tensors, buffer);
    return str(tensor, " + (", offset_at(access, index), ")");
  }

  std::string pack_at(BufferId buffer, const Access& access) {
    const std::string address = address_at(buffer, access, "i");
    return str(address, ", ", spell(access.runs.empty() ? 0 : access.runs[0].stride));
  }

  std::string definition_of(int id) {
    const Value& value = values_[id];
    std::string text = value.text;
    if (value.kind == Kind::Load) {
      text = value.is_per_row ? "*(" + address_at(value.buffer, value.access, "row") + ")"
                              : str("in", id, ".at[k]");
      if (value.type == Type::Bool) text = "ToBool(" + text + ")";  // any byte but 0 is true
    } else if (value.kind == Kind::Iota) {
      text = offset_at(value.access, value.is_per_row ? "row" : "(i + k)", "Int64");
    } else if (value.kind == Kind::Compute) {
      for (const int operand : value.operands) text += str(text.empty() ? "v" : ", v", operand);
      text = str(name_of(value.op), "(", text, ")");
    }
    return str("const ", name_of(value.type), " v", id, " = ", text, ";\n");
  }

  // Loads the packs from element `i` on that the wanted values need, and runs `ending` for each element k.
  std::string over_pack(const std::vector<int>& wanted, const std::string& ending) {
    std::vector<bool> is_needed(values_.size());
    for (const int id : wanted) is_needed[id] = true;
    for (auto id = std::ssize(values_) - 1; id >= 0; --id) {
      if (values_[id].is_per_row) is_needed[id] = false;
      if (!is_needed[id]) continue;
      for (const int operand : values_[id].operands) is_needed[operand] = true;
    }
    std::string loads;
    std::string steps;
    for (int id = 0; id < std::ssize(values_); ++id) {
      if (!is_needed[id]) continue;
      const Value& value = values_[id];
      if (value.kind == Kind::Load)
        loads += str("const auto in", id, " = load<kPack>(", pack_at(value.buffer, value.access), ");\n");
      steps += definition_of(id);
    }
    return str(loads, "#pragma unroll\nfor (int k = 0; k < kPack; ++k) {\n", steps, ending, "}\n");
  }

  // Empty if there are none.
  std::string stores_of_pack() {
    std::vector<int> wanted;
    std::string before;
    std::string within;
    std::string after;
    for (const auto& [id, buffer, access] : stores_) {
      if (values_[id].is_per_row) continue;
      wanted.push_back(id);
      before += str("Pack<", name_of(values_[id].type), ", kPack> out", id, ";\n");
      within += str("out", id, ".at[k] = v", id, ";\n");
      after += str("store(", pack_at(buffer, access), ", out", id, ");\n");
    }
    return wanted.empty() ? "" : before + over_pack(wanted, within) + after;
  }

  std::string body_for_elements() {
    kernel_.threads = 128;
    per_block_ = kernel_.threads * pack_;
    std::string text = str("const Index i = (Index(block) * ", kernel_.threads, " + threadIdx.x) * kPack;\n",
                           "if (i >= Index(size0)) return;\n");
    for (int id = 0; id < std::ssize(values_); ++id) {
      if (values_[id].is_per_row) text += definition_of(id);
    }
    const std::string stores = stores_of_pack();
    // The last thread takes what is left one element at a time.
    if (!is_multiple(group_.count, pack_))
      text +=
          str("if (Index(size0) - i < kPack) {\nconstexpr int kPack = 1;\n",
              "for (Index j = i; j < Index(size0); ++j) {\nconst Index i = j;\n", stores, "}\nreturn;\n}\n");
    return text + stores;
  }

  int threads_per_row() const {
    constexpr std::int64_t kManyRows = 1024;
    const Size& length = group_.row_length;
    const auto packs = static_cast<int>(std::bit_ceil<std::uint64_t>((length.hint() + pack_ - 1) / pack_));
    const bool has_many = kernel_.sizes[0].hint() >= kManyRows;
    // A length that changes may grow far beyond its first value.
    const int fewest = length.is_constant() ? 1 : has_many ? 32 : 128;
    return std::clamp(has_many && packs > 32 ? std::max(packs / 4, 32) : packs, fewest, 512);
  }

  // Threads beyond the last row repeat it, since all must take part in a reduction.
  std::string body_for_rows() {
    const int threads = threads_per_row();
    kernel_.threads = threads > 32 ? threads : 128;
    per_block_ = kernel_.threads / threads;
    const std::string length = spell(group_.row_length);
    const std::string along_row =
        str("#pragma unroll 4\nfor (Index j = lane * kPack; j < ", length, "; j += ", threads,
            " * kPack) {\nconst Index i = row * ", length, " + j;\n");
    std::string text =
        str("const Index own_row = Index(block) * ", per_block_, " + threadIdx.x / ", threads,
            ";\nconst Index row = min(own_row, Index(size0 - 1)), lane = threadIdx.x % ", threads, ";\n");
    for (int id = 0; id < std::ssize(values_); ++id) {
      const Value& value = values_[id];
      if (value.is_per_row && value.kind != Kind::Reduce) text += definition_of(id);
      if (value.kind != Kind::Reduce) continue;
      const char* const type = name_of(value.type);
      const char* const combine = name_of(value.op);
      text += str(type, " v", id, " = ", start_of_reduction(value.op, value.type), ";\n", along_row);
      text +=
          over_pack(value.operands, str("v", id, " = ", combine, "(v", id, ", v", value.operands[0], ");\n"));
      text += str("}\nv", id, " = across_row<", threads, ">(v", id, ", [](", type, " x, ", type,
                  " y) { return ", combine, "(x, y); });\n");
    }
    // All have read a row's own value before one overwrites it.
    text += str(threads > 32 ? "__syncthreads" : "__syncwarp", "();\nif (own_row != row) return;\n");
    if (const std::string stores = stores_of_pack(); !stores.empty()) text += along_row + stores + "}\n";
    for (const auto& [id, buffer, access] : stores_) {
      if (values_[id].is_per_row)
        text += str("if (lane == 0) *(", address_at(buffer, access, "row"), ") = v", id, ";\n");
    }
    return text;
  }

  const Group& group_;
  const std::vector<Buffer>& buffers_;
  const bool has_rows_;
  std::vector<Value> values_;
  std::map<BufferId, int> made_;
  std::vector<Store> stores_;
  std::int64_t pack_ = 1;
  std::int64_t per_block_ = 1;
  cuda::GeneratedKernel kernel_;
};

}  // namespace

cuda::GeneratedKernel generate_cuda_kernel(const Group& group, const std::vector<Buffer>& buffers,
                                           const std::vector<bool>& is_stored) {
  cuda::GeneratedKernel kernel{.code = {.name = identifier_for(group.name)}, .title = group.name};
  std::vector<std::string> routines;
  std::string calls;
  for (std::size_t i = 0; i <= group.companions.size(); ++i) {
    const cuda::GeneratedKernel part =
        CudaGenerator(i == 0 ? group : group.companions[i - 1], buffers, is_stored).finish();
    std::string arguments = i == 0 ? "blockIdx.x" : str("blockIdx.x - start", i);
    for (const BufferId buffer : part.tensors)
      arguments += ", " + parameter("tensor", kernel.tensors, buffer);
    for (const BufferId buffer : part.numbers)
      arguments += ", " + parameter("number", kernel.numbers, buffer);
    kernel.parts.push_back({kernel.sizes.size(), part.parts[0].per_block});
    for (const Size& size : part.sizes) {
      arguments += str(", size", kernel.sizes.size());
      kernel.sizes.push_back(size);
    }
    kernel.threads = part.threads;
    calls += str(i < group.companions.size() ? str("if (blockIdx.x < start", i + 1, ") ") : "", "return ",
                 parameter("part", routines, part.code.text), "::run(", arguments, ");\n");
  }
  for (std::size_t i = 0; i < routines.size(); ++i)
    kernel.code.text += str("namespace part", i, " {\n", routines[i], "}\n\n");
  kernel.code.text +=
      str("extern \"C\" __global__ void __launch_bounds__(", kernel.threads, ") ", kernel.code.name, "(",
          parameters_of(kernel, buffers), ") {\nafter_earlier_kernels();\n", calls, "}\n");
  return kernel;
}

}  // namespace torchtrace::fusion
