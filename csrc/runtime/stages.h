// A graph with nodes whose results no plan can foresee, such as x[mask] or item(). Those are called through
// Python. What lies between them is planned as a graph of its own, once its inputs are there, so that sizes
// which depend on data get symbols as any input's do.
#pragma once

#include "runtime/executor.h"

namespace torchtrace {

class Stages {
 public:
  // Null if the graph has no such node.
  static std::shared_ptr<Stages> of(const Script& script, const std::string& name, NativeOptions options);

  Ref run(const Script& script, std::span<PyObject* const> arguments);

  // Of all that has been planned so far.
  Executor::Account account() const;
  std::string text() const;
  std::vector<Launch> launches(const Script& script) const;
  int traverse(visitproc visit, void* arg) const;

 private:
  struct Stage {
    std::vector<NodeId> nodes;
    bool is_unforeseen = false;
    std::vector<NodeId> inputs{};
    std::vector<NodeId> outputs{};
    std::vector<NodeId> released{};
    std::shared_ptr<Executor> executor{};
    std::int64_t calls = 0;
  };

  static void connect(const Script& script, Stage& stage);
  static Graph graph_of(const Script& script, const Stage& stage);
  void run_planned(const Script& script, Stage& stage, std::vector<Ref>& values);

  std::vector<Stage> stages_;
  std::string name_;
  NativeOptions options_;
};

}  // namespace torchtrace
