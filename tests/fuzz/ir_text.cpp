// Any text is a function of the IR or an error, and a valid function prints as text that parses to the same.
#include "fuzzer.h"
#include "ir/text.h"
#include "ir/verifier.h"

namespace torchtrace {

void fuzz(std::string_view input) {
  ir::Function function;
  try {
    function = ir::parse(input);
  } catch (const ParseError&) {
    return;
  }
  try {
    ir::verify(function);
  } catch (const std::logic_error&) {
    return;
  }
  const std::string text = to_string(function);
  require(to_string(ir::parse(text)) == text, "this prints as it reads", text);
}

}  // namespace torchtrace
