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
  ExitNotes exit;
};

// Python functions of a node's id, for a TensorFacts tuple, the Frame tuples outermost first, and
// (turn, kept_until). They hold nothing that could be part of a reference cycle.
struct NoteReaders {
  Ref tensor;
  Ref frames;
  Ref exit;
};
NoteReaders make_note_readers(const Graph& graph);

// The notes behind any of them.
const std::vector<Note>& notes_of(PyObject* reader);

// A TensorFacts tuple.
Ref facts_of(const TensorMeta& meta);
// Its inverse. Nothing if the dtype or device has no name here.
std::optional<TensorMeta> meta_from_facts(PyObject* facts);

}  // namespace torchtrace
