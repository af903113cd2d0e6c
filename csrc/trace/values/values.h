// What the tracer computes with. A Value stands for one Python object: either one from outside, which has a
// source, or one that the traced code made, which exists only if the rewritten code has to rebuild it.
#pragma once

#include <cstdint>
#include <memory>
#include <unordered_map>
#include <utility>
#include <vector>

#include "graph/graph.h"
#include "guards/source.h"
#include "python/objects.h"

namespace torchtrace {

class Trace;
struct Frame;
struct Value;
struct Dict;
struct Tensor;

using Values = std::vector<Value*>;

// Counts the instructions before which a trace could stop. Tracing again gives the same numbers.
using Step = int;

struct Args {
  Values positional{};
  std::vector<std::pair<PyObject*, Value*>> keywords{};

  Args with_first(Value* first) const {
    Args all = *this;
    all.positional.insert(all.positional.begin(), first);
    return all;
  }
  Args without_first() const { return {{positional.begin() + 1, positional.end()}, keywords}; }
};

// A call of a real function, to be made by the rewritten code.
struct Recipe {
  Ref function{};
  Args args{};
};

// What any object may have besides the contents that its kind gives it.
struct Attributes {
  Dict* dict = nullptr;
  // By member or getset descriptor: __slots__, a cell's contents, a function's defaults. Null means unset.
  std::vector<std::pair<PyObject*, Value*>> fields;
  Recipe recipe;  // how a new object is made, before it is filled
};

struct Value {
  enum class Kind : std::uint8_t {
    Unread,
    Constant,
    Late,
    Tensor,
    Tuple,
    List,
    Dict,
    Set,
    Method,
    Iterator,
    Generator,
    Address,
    PendingText,
    Object,
  };

  explicit Value(Kind kind) : kind(kind) {}
  virtual ~Value() = default;
  Value(const Value&) = delete;
  Value& operator=(const Value&) = delete;

  bool is_outside() const { return source != kNoSource; }
  Attributes& attributes() {
    if (!attributes_or_null) attributes_or_null = std::make_unique<Attributes>();
    return *attributes_or_null;
  }

  const Kind kind;
  bool is_pinned = false;         // `real` is the same object on every call
  bool is_written = false;        // an outside object that the trace has changed
  bool identity_matters = false;  // the trace relied on its not being some other object
  bool is_hollow = false;         // a class that the trace has made; see class_statements.h
  SourceId source = kNoSource;
  Step birth = 0;  // where to stop instead, should a new object turn out impossible to rebuild
  PyTypeObject* type = nullptr;
  Ref real;  // for an outside object, what it is on this call
  std::unique_ptr<Attributes> attributes_or_null;
};

template <Value::Kind K>
struct ValueOfKind : Value {
  static constexpr Kind kKind = K;
  ValueOfKind() : Value(K) {}
};

// An outside object that nothing has looked at yet, and that therefore has no guard.
struct Unread : ValueOfKind<Value::Kind::Unread> {
  Trace* trace = nullptr;
  Value* resolved = nullptr;
  bool is_variable = false;
};

// Immutable data. Only its type is guarded until somebody asks for its value.
struct Constant : ValueOfKind<Value::Kind::Constant> {
  // It changes from call to call, so what is computed from it should be computed on each call too.
  bool is_variable = false;
};

// A number that only the graph can compute; see late.h.
struct Late : ValueOfKind<Value::Kind::Late> {
  NodeId node = -1;
  Ref example;
  bool is_steady = false;       // it is likely to be the example on every call
  Value* settled = nullptr;     // the constant that it has been checked to be
  Tensor* addressed = nullptr;  // instead of a node: the tensor whose data_ptr() it is
};

struct Tensor : ValueOfKind<Value::Kind::Tensor> {
  NodeId node = -1;  // an outside tensor has none until an operation uses it
  std::optional<TensorMeta> meta;
  bool has_unknown_sizes = false;   // they depend on data, and `meta` is only an example
  Tensor* base = this;              // the first tensor known to have its memory
  bool is_detached = false;         // from that tensor's autograd history
  Tensor* data_of = nullptr;        // the tensor whose `.data` it is
  std::uint64_t unsteady_dims = 0;  // see unknown_sizes.h
  std::vector<Late*> late_sizes;    // those that have been asked for

  int writes = 0;           // to its memory, if it is a base. The facts below hold until the first
  bool is_literal = false;  // see value_of_literal
  bool is_uniform_draw = false;
  std::optional<bool> certain_truth;
};

// Outside containers are read no further than the trace needs: `is_loaded` says that the contents are
// complete.

struct Tuple : ValueOfKind<Value::Kind::Tuple> {
  Values items;
  bool is_loaded = true;
};

// Also a deque. Until it is loaded, `items` is what has been appended.
struct List : ValueOfKind<Value::Kind::List> {
  Values items;
  Values original;  // what an outside one held, once it is loaded
  bool is_loaded = true;
};

// A real object that hashes and compares as a dict key or set item would.
struct Key {
  Ref object;
  Py_hash_t hash = 0;

  bool operator==(const Key& other) const {
    return hash == other.hash && check(PyObject_RichCompareBool(object, other.object, Py_EQ)) != 0;
  }
  struct Hash {
    std::size_t operator()(const Key& key) const { return static_cast<std::size_t>(key.hash); }
  };
};

// Until it is loaded, `entries` is what is known so far, and a null value means that the key is absent.
struct Dict : ValueOfKind<Value::Kind::Dict> {
  struct Entry {
    Value* key;
    Value* value;
  };
  std::vector<Entry> entries;  // once loaded, in order; a removed entry keeps its place, with a null value
  std::unordered_map<Key, int, Key::Hash> positions;
  std::vector<Entry> early_writes;  // those made before it was loaded; null removes
  int size = 0;
  int key_changes = 0;
  bool is_loaded = true;
  bool is_being_searched = false;  // by a lookup that may run a key's __eq__
};

// Also a frozenset. A real set of Key objects does the work, so that iteration has CPython's order.
struct Set : ValueOfKind<Value::Kind::Set> {
  Ref keys;  // null until it is loaded
};

struct Method : ValueOfKind<Value::Kind::Method> {
  Value* function = nullptr;
  Value* self = nullptr;
};

struct Iterator : ValueOfKind<Value::Kind::Iterator> {
  enum class Over : std::uint8_t { Sequence, Keys, Values, Items, Outside };
  Over over = Over::Sequence;
  Value* container = nullptr;  // for Outside, the result of its __reduce__()
  int position = 0;
  int yielded = 0;
  Value* original = nullptr;  // the set or deque of which `container` is a copy
  int key_changes = 0;        // the dict's, when iteration began
  bool is_exhausted = false;
};

struct Generator : ValueOfKind<Value::Kind::Generator> {
  enum class State : std::uint8_t { Created, Suspended, Running, Finished };
  State state = State::Created;
  Frame* frame = nullptr;
  Value* handled_exception = nullptr;
};

// The result of id(): an int whose value is not known, good only as a key and for equality.
struct Address : ValueOfKind<Value::Kind::Address> {
  Value* target() { return attributes().recipe.args.positional[0]; }
};

// A str that only the rewritten code can make; see pending_text.
struct PendingText : ValueOfKind<Value::Kind::PendingText> {};

// Instances, classes, modules, functions, cells, exceptions: whatever has nothing but attributes.
struct Object : ValueOfKind<Value::Kind::Object> {};

// Looks at a value for the first time, which guards its type.
Value* resolve(Unread* unread);
inline Value* resolve(Value* value) {
  return value->kind == Value::Kind::Unread ? resolve(static_cast<Unread*>(value)) : value;
}

// Null if the value is of another kind.
template <typename T>
T* as(Value* value) {
  value = resolve(value);
  return value->kind == T::kKind ? static_cast<T*>(value) : nullptr;
}

inline PyTypeObject* type_of(Value* value) { return resolve(value)->type; }
inline bool is_none(Value* value) { return type_of(value) == Py_TYPE(Py_None); }
inline std::string type_name(Value* value) { return type_name(type_of(value)); }

}  // namespace torchtrace
