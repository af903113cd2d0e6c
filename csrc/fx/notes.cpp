#include "fx/notes.h"

#include <algorithm>

#include "python/objects.h"

namespace torchtrace {
namespace {

constexpr const char* kCapsuleName = "torchtrace.notes";

std::vector<Note>* notes_in(PyObject* capsule) {
  return static_cast<std::vector<Note>*>(PyCapsule_GetPointer(capsule, kCapsuleName));
}

const Note& note_at(PyObject* capsule, PyObject* id) { return notes_in(capsule)->at(PyLong_AsSize_t(id)); }

Ref tuple_of(const std::vector<std::int64_t>& numbers) {
  std::vector<Ref> items(numbers.size());
  std::ranges::transform(numbers, items.begin(), make_int);
  return torchtrace::make_tuple(items);
}

std::vector<std::int64_t> numbers_in(PyObject* tuple) {
  std::vector<std::int64_t> numbers;
  for (PyObject* item : tuple_items(tuple)) {
    numbers.push_back(PyLong_AsLongLong(item));
    if (PyErr_Occurred() != nullptr) throw PythonError();
  }
  return numbers;
}

Ref or_none(const Ref& object) { return object ? object : none(); }

PyObject* read_tensor(PyObject* capsule, PyObject* id) {
  return at_boundary([&] {
    const std::optional<TensorMeta>& meta = note_at(capsule, id).meta;
    return meta ? facts_of(*meta) : none();
  });
}

PyObject* read_frames(PyObject* capsule, PyObject* id) {
  return at_boundary([&] {
    std::vector<Ref> frames;
    for (const Origin* at = note_at(capsule, id).origin.get(); at != nullptr; at = at->caller.get()) {
      frames.push_back(
          make_tuple({or_none(at->filename), make_int(at->line), or_none(at->function),
                      make_str(at->module_path), make_str(at->module_class), or_none(at->module_type)}));
    }
    std::ranges::reverse(frames);
    return torchtrace::make_tuple(frames);
  });
}

PyObject* read_exit(PyObject* capsule, PyObject* id) {
  return at_boundary([&] {
    const ExitNotes& exit = note_at(capsule, id).exit;
    return make_tuple({make_int(exit.turn), make_int(exit.kept_until)});
  });
}

PyMethodDef exit_reader = {"read_exit", read_exit, METH_O, nullptr};
PyMethodDef tensor_reader = {"read_tensor", read_tensor, METH_O, nullptr};
PyMethodDef frames_reader = {"read_frames", read_frames, METH_O, nullptr};

}  // namespace

NoteReaders make_note_readers(const Graph& graph) {
  auto notes = std::make_unique<std::vector<Note>>();
  notes->reserve(graph.nodes().size());
  for (const Node& node : graph.nodes()) notes->push_back({node.meta, node.origin, node.exit});
  const Ref capsule =
      steal_or_throw(PyCapsule_New(notes.get(), kCapsuleName, [](PyObject* self) { delete notes_in(self); }));
  std::ignore = notes.release();
  return {steal_or_throw(PyCFunction_New(&tensor_reader, capsule)),
          steal_or_throw(PyCFunction_New(&frames_reader, capsule)),
          steal_or_throw(PyCFunction_New(&exit_reader, capsule))};
}

const std::vector<Note>& notes_of(PyObject* reader) {
  const std::vector<Note>* notes = notes_in(PyCFunction_GetSelf(reader));
  if (notes == nullptr) throw PythonError();
  return *notes;
}

Ref facts_of(const TensorMeta& meta) {
  return make_tuple({tuple_of(meta.sizes), tuple_of(meta.strides), make_str(dtype_name(meta)),
                     make_str(device_name(meta)), make_bool(meta.requires_grad), make_bool(meta.is_leaf),
                     make_bool(meta.is_inference), make_bool(meta.is_conj), make_bool(meta.is_neg)});
}

std::optional<TensorMeta> meta_from_facts(PyObject* facts) {
  PyObject* sizes = nullptr;
  PyObject* strides = nullptr;
  const char* dtype = nullptr;
  const char* device = nullptr;
  int requires_grad = 0;
  int is_leaf = 0;
  int is_inference = 0;
  int is_conj = 0;
  int is_neg = 0;
  if (PyArg_ParseTuple(facts, "O!O!ssppppp", &PyTuple_Type, &sizes, &PyTuple_Type, &strides, &dtype, &device,
                       &requires_grad, &is_leaf, &is_inference, &is_conj, &is_neg) == 0) {
    throw PythonError();
  }
  TensorMeta meta{.sizes = numbers_in(sizes),
                  .strides = numbers_in(strides),
                  .requires_grad = requires_grad != 0,
                  .is_leaf = is_leaf != 0,
                  .is_inference = is_inference != 0,
                  .is_conj = is_conj != 0,
                  .is_neg = is_neg != 0};
  if (!set_dtype(meta, dtype) || !set_device(meta, device)) return std::nullopt;
  return meta;
}

}  // namespace torchtrace
