#include "torch/inference_mode.h"

#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

namespace torchtrace {

void set_inference_mode(bool is_on, bool is_grad_enabled, bool is_forward_grad_enabled) {
  c10::AutogradState& autograd = c10::AutogradState::get_tls_state();
  autograd.set_inference_mode(is_on);
  autograd.set_grad_mode(is_grad_enabled);
  autograd.set_fw_grad_mode(is_forward_grad_enabled);

  c10::impl::LocalDispatchKeySet keys = c10::impl::tls_local_dispatch_key_set();
  keys.excluded_ =
      is_on ? keys.excluded_ | c10::autograd_dispatch_keyset : keys.excluded_ - c10::autograd_dispatch_keyset;
  c10::impl::_force_tls_local_dispatch_key_set(keys);
  c10::impl::tls_set_dispatch_key_included(c10::DispatchKey::ADInplaceOrView, !is_on);
}

}  // namespace torchtrace
