// Where the results of a view operator lie in its first argument, whose sizes may have symbols.
// The arguments are valid at their hints. A rule assumes what keeps them valid.
#pragma once

#include "ops/operators.h"

namespace torchtrace::view_rules {

Views alias(const OperatorCall& call);
Views reshape(const OperatorCall& call);
Views as_strided(const OperatorCall& call);
Views expand(const OperatorCall& call);
Views permute(const OperatorCall& call);
Views transpose(const OperatorCall& call);
Views slice(const OperatorCall& call);
Views select(const OperatorCall& call);
Views squeeze(const OperatorCall& call);
Views unsqueeze(const OperatorCall& call);
Views split(const OperatorCall& call);
Views unbind(const OperatorCall& call);
Views unfold(const OperatorCall& call);
Views diagonal(const OperatorCall& call);

}  // namespace torchtrace::view_rules
