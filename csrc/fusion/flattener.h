// Turns consecutive programs into one pure dataflow, without repeated work.
#pragma once

#include <map>
#include <span>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "fusion/dataflow.h"
#include "graph/graph.h"

namespace torchtrace::fusion {

// A program of kernels, which autograd has no part in, and the registers that are its slots.
struct Stage {
  const Program* program;
  std::span<const int> registers;
  Effects effects;
};

// How the tensors that outlive the work get into their registers.
struct Epilogue {
  struct Root {
    int reg;
    BufferId buffer;
    const TensorMeta* copy_as;  // set if another root has the buffer
  };
  // Views are made by their own operators, so that they know their bases.
  struct View {
    const AtenCall* call;
    const int* slots;
  };
  std::vector<Root> roots;
  std::vector<View> views;
  std::vector<int> written;  // a register for each write that eager counts in a tensor's version
  std::vector<int> dropped;  // registers that were only filled on the way
};

struct Dataflow {
  std::vector<Buffer> buffers;
  std::vector<Operation> operations;
  Epilogue epilogue;
};

class Flattener {
 public:
  // False if the stage has effects outside the dataflow, or is not for the CPU. Nothing can be added after
  // that.
  bool add(const Stage& stage);
  // Of the tensor that the register holds before the work starts; 0 if the stages read no such tensor.
  std::int64_t input_bytes(int reg) const;
  // `released` are the registers that nothing after the stages reads.
  Dataflow finish(const std::unordered_set<int>& released);

 private:
  // Memory as eager sees it. A write to it gives it a new buffer.
  struct Storage {
    BufferId buffer;
    int root;  // the register of the tensor that it was made for
  };
  struct Tensor {
    int storage;
    std::int64_t offset;
    const TensorMeta* meta;
  };
  struct Write {
    int reg;
    BufferId earlier;
  };

  bool add_call(const Stage& stage, const AtenCall& call);
  bool add_views(const Stage& stage, const AtenCall& call);
  bool add_write(const Stage& stage, const AtenCall& call);
  bool add_computation(const Stage& stage, const AtenCall& call);

  const Tensor& tensor_in(const Stage& stage, int slot);
  LibraryCall resolve(const Stage& stage, const AtenCall& call);
  BufferId new_buffer(const TensorMeta& meta);
  void write_recipe(Operation& operation, std::vector<Term> results);

  Epilogue plan_epilogue(const std::unordered_set<int>& released);

  std::vector<Buffer> buffers_;
  std::vector<Storage> storages_;
  std::unordered_map<int, Tensor> tensors_;  // by register
  std::vector<Operation> operations_;
  std::vector<Epilogue::View> views_;
  std::vector<Write> writes_;
  std::vector<int> results_;         // the registers of the stages' results
  std::unordered_set<int> outside_;  // the registers that are filled before the work starts
  std::map<std::vector<std::int64_t>, std::size_t> known_operations_;
};

}  // namespace torchtrace::fusion
