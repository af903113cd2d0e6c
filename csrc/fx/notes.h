// What the IR knows of its nodes, kept for torchtrace/_fx/meta.py to make `node.meta` of on demand.
#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "graph/graph.h"

namespace torchtrace {

struct Note {
  std::optional<TensorMeta> meta;
  std::shared_ptr<const Origin> origin;
};

// Two Python functions of a node's id: one returns a TensorFacts tuple, the other the Frame tuples, outermost
// first. They hold nothing that could be part of a reference cycle.
struct NoteReaders {
  Ref tensor;
  Ref frames;
};
NoteReaders make_note_readers(const Graph& graph);

// The notes behind either reader.
const std::vector<Note>& notes_of(PyObject* reader);

// A TensorFacts tuple.
Ref facts_of(const TensorMeta& meta);
// Its inverse. Nothing if the dtype or device has no name here.
std::optional<TensorMeta> meta_from_facts(PyObject* facts);

}  // namespace torchtrace
