// What a trace is asked for, and what earlier traces of the same frames have found out.
#pragma once

#include <memory>
#include <set>
#include <string>

#include "bytecode/code.h"
#include "trace/tensors/examples.h"
#include "trace/tensors/tallies.h"
#include "trace/values/budget.h"

namespace torchtrace {

// Which outside numbers become inputs rather than constants.
enum class Variation : std::uint8_t { Never, OnceSeen, Always };

struct TraceSettings {
  PyObject* options = Py_None;  // a torchtrace._capture.options.Options, which an export need not have
  bool is_export = false;
  Limits limits;
  bool may_break = true;
  Variation numbers_vary = Variation::OnceSeen;
  std::set<std::string> varying;  // names of the sources that have been seen to change
  bool reads_data = false;        // whether the graph may have late numbers, and what else few backends take
  bool reads_buffers = true;      // see is_setting_in_buffer
  bool makes_checks = true;
  bool makes_guesses = true;
  bool says_where_it_stops = true;  // the backend does, for certain

  bool captures_steps = false;  // the graph may have backward passes; see gradients.h
  bool fuses = false;           // the backend does
  bool follows_tallies = false;
  TallyValues tallies_before;
  // What earlier traces of the same frames have found out.
  std::shared_ptr<RealExamples> real_examples;  // null while made-up ones will do
  std::set<Step> check_steps;                   // those that a side exit goes back to
  std::set<const Code*> assumed_constant;       // functions that are marked so, and can't be traced
};

}  // namespace torchtrace
