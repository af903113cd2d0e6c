// PyMemberDef and its constants, whose header must come after Python.h.
#pragma once

#include "python/ref.h"
// Kept apart, so that the includes are not sorted.
#include <structmember.h>
