#include "guards/source.h"

#include <bit>

#include "python/introspection.h"
#include "python/native_function.h"
#include "torch/tensors.h"

namespace torchtrace {
namespace {

PyObject* elements(PyObject* container) {
  PyTypeObject* base = global_type<"collections", "deque">();
  if (PyDict_Check(container)) base = PyODict_Check(container) ? &PyODict_Type : &PyDict_Type;
  if (PyAnySet_Check(container)) base = &PySet_Type;
  const Ref iterator = Ref::steal(base->tp_iter(container));
  return iterator ? PySequence_Tuple(iterator) : nullptr;
}

// `state` is (iter, (sequence,), position). A finished iterator has no position, nor has one of a range
// from Python 3.12, which shortens the range instead.
PyObject* upcoming(PyObject* state, int ahead) {
  const auto parts = tuple_items(state);
  const Py_ssize_t position = parts.size() > 2 && PyLong_Check(parts[2]) ? PyLong_AsSsize_t(parts[2]) : 0;
  PyObject* sequence = PyTuple_GET_ITEM(parts[1], 0);
  const PyTypeObject* base = Py_TYPE(sequence);
  if (PyList_Check(sequence)) base = &PyList_Type;
  if (PyTuple_Check(sequence)) base = &PyTuple_Type;
  return base->tp_as_sequence->sq_item(sequence, position + ahead);
}

PyObject* call(PyObject* function, const std::vector<SourceId>& operands, std::span<const Ref> earlier) {
  std::vector<PyObject*> args;
  args.reserve(operands.size());
  for (const SourceId operand : operands) args.push_back(earlier[operand]);
  return PyObject_Vectorcall(function, args.data(), args.size(), nullptr);
}

PyObject* new_reference_to(const Source& source, std::span<const Ref> earlier,
                           std::span<PyObject* const> arguments) {
  PyObject* base = source.base == kNoSource ? nullptr : earlier[source.base].get();
  switch (source.kind) {
    case Source::Kind::Argument: return Py_NewRef(arguments[source.index]);
    case Source::Kind::Known: return Py_NewRef(source.object);
    case Source::Kind::HandledException: return handled_exception().release();
    case Source::Kind::InstanceDict:
      return PyType_Check(base) ? namespace_of(as_type(base)).release()
                                : PyObject_GenericGetDict(base, nullptr);
    case Source::Kind::TypeAttribute: return Py_XNewRef(find_in_mro(as_type(base), source.object));
    case Source::Kind::Field:
      return Py_TYPE(source.object)->tp_descr_get(source.object, base, as_object(Py_TYPE(base)));
    case Source::Kind::DictItem: {
      PyObject* key = source.object != nullptr ? source.object : earlier[source.operands[0]].get();
      return Py_XNewRef(PyDict_GetItemWithError(base, key));
    }
    case Source::Kind::SequenceItem:
      return source.index < Py_SIZE(base) ? Py_NewRef(PySequence_Fast_GET_ITEM(base, source.index)) : nullptr;
    case Source::Kind::Elements: return elements(base);
    case Source::Kind::Upcoming: return upcoming(base, source.index);
    case Source::Kind::TensorSize: return PyLong_FromLongLong(size_of(base, source.index));
    case Source::Kind::TensorStride: return PyLong_FromLongLong(stride_of(base, source.index));
    case Source::Kind::Call: return call(base, source.operands, earlier);
  }
  return nullptr;
}

bool same_bits(double left, double right) {
  return std::bit_cast<std::uint64_t>(left) == std::bit_cast<std::uint64_t>(right);
}

}  // namespace

Ref fetch(const Source& source, std::span<const Ref> earlier, std::span<PyObject* const> arguments) {
  PyObject* value = new_reference_to(source, earlier, arguments);
  if (value == nullptr && PyErr_Occurred() != nullptr) drop_error();
  return Ref::steal(value);
}

Ref handled_exception() {
  PyObject* handled = PyErr_GetHandledException();
  return handled != nullptr ? Ref::steal(handled) : Ref::create(Py_None);
}

Py_ssize_t length_of(PyObject* container) {
  if (PyDict_Check(container)) return PyDict_GET_SIZE(container);
  return PyAnySet_Check(container) ? PySet_GET_SIZE(container) : Py_SIZE(container);
}

bool is_same_constant(PyObject* left, PyObject* right) {
  if (left == right) return true;
  if (Py_TYPE(left) != Py_TYPE(right) || PyCode_Check(left)) return false;
  if (PyFloat_Check(left)) return same_bits(PyFloat_AS_DOUBLE(left), PyFloat_AS_DOUBLE(right));
  if (PyComplex_Check(left) || PyRange_Check(left)) return repr_of(left) == repr_of(right);
  return check(PyObject_RichCompareBool(left, right, Py_EQ)) != 0;
}

}  // namespace torchtrace
