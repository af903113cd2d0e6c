// PyTorch enters inference mode through an object that remembers the way back, which a graph that fails half
// way would leave behind. This is a plain setter, like those of the other modes.
#pragma once

namespace torchtrace {

void set_inference_mode(bool is_on, bool is_grad_enabled, bool is_forward_grad_enabled);

}  // namespace torchtrace
