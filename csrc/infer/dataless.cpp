#include "infer/dataless.h"

#include <utility>

namespace torchtrace {
namespace {

// More than any tensor needs. A view is then never out of bounds, which would depend on what TensorMeta
// doesn't record, and resizing never has to reallocate.
constexpr std::int64_t kCapacity = std::int64_t{1} << 56;

thread_local bool null_pointers = false;

// Its address tells our storages from all others.
struct NoMemory final : c10::Allocator {
  c10::DataPtr allocate(std::size_t /*bytes*/) override {
    throw Refused(Refusal::Kind::Unsupported, "it allocates a storage by itself");
  }
  void copy_data(void* /*target*/, const void* /*source*/, std::size_t /*bytes*/) const override {}
};

NoMemory& no_memory() {
  static auto* const allocator = new NoMemory;
  return *allocator;
}

}  // namespace

at::Tensor make_dataless(const TensorMeta& meta) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), static_cast<std::size_t>(kCapacity),
                       c10::DataPtr(nullptr, device_of(meta)), &no_memory(), /*resizable=*/true);
  at::Tensor tensor = make_tensor(meta, std::move(storage));
  if (!null_pointers) forbid_data_access(tensor);
  return tensor;
}

at::Tensor make_dataless(c10::IntArrayRef sizes, c10::ScalarType dtype, c10::Device device,
                         c10::MemoryFormat format) {
  at::Tensor tensor = make_dataless(plain_meta({}, {}, dtype, device));
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(sizes);
  tensor.unsafeGetTensorImpl()->empty_tensor_restride(format);
  return tensor;
}

bool is_dataless(const at::Tensor& tensor) {
  return tensor.is_meta() || (tensor.has_storage() && tensor.storage().allocator() == &no_memory());
}

void forbid_data_access(const at::Tensor& tensor) {
  // Kernels for the meta device expect a null pointer.
  if (tensor.is_meta() || !is_dataless(tensor)) return;
  tensor.storage().unsafeGetStorageImpl()->release_data_and_set_meta_custom_data_ptr_error_msg_(
      std::string(kDataNeeded));
}

NullPointers::NullPointers() : were_given_(std::exchange(null_pointers, true)) {}
NullPointers::~NullPointers() { null_pointers = were_given_; }
bool NullPointers::are_given() { return null_pointers; }

}  // namespace torchtrace
