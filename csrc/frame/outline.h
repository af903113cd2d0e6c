// What the rewriter knew when it wrote a frame's code, from which torchtrace/_capture/source.py writes the
// same as Python when somebody asks.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "frame/session.h"
#include "rewrite/rewrite.h"

namespace torchtrace {

class Outline {
 public:
  Outline(const Site& site, const Exit& exit, Rewritten rewritten, std::size_t input_count);

  // The keywords of that module's `Outline`. `stub` is the name of the compiled stub, or empty.
  Ref to_python(const GuardSet& guards, const std::string& stub) const;
  const Ref& code() const { return code_; }
  // Lets go of the code and the resume stubs, which lead back to its stub where no collector can see.
  void detach();
  void list_references(std::vector<const Ref*>& into) const;

 private:
  Ref code_;
  Ref shown_;                           // the code of the function that the user sees
  std::string resume_stub_;             // that leads here, if any
  std::vector<std::string> arguments_;  // the names of the values that the site starts from
  std::vector<SourceId> sources_;
  std::size_t input_count_;
  std::size_t output_count_;
  std::vector<Rewritten::Step> steps_;

  // At a break.
  std::vector<std::string> state_;  // the names of its values
  std::vector<FrameShape::Slot> stack_;
  Ref broken_;  // the code of the innermost frame
  int index_ = -1;
  bool runs_instruction_;
  ResumeStubs ways_;  // once it is detached, their names
};

}  // namespace torchtrace
