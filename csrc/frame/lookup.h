// Finds the entry of a site that fits a call, and has one compiled if none does.
#pragma once

#include <memory>
#include <span>

#include "frame/session.h"

namespace torchtrace {

struct Hit {
  Shared<const Entry> entry;
  Ref inputs;  // for its function
};

// It has no entry if the frame is to run in CPython.
Hit find_entry(Session& session, Site& site, std::span<PyObject* const> arguments);

}  // namespace torchtrace
