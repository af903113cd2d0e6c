"""Hands a graph to a compiler that is built on AOTAutograd. Importing this module imports Dynamo.

AOTAutograd specialises on whatever it sees in the example inputs, and relies on Dynamo to guard it. So it
is shown inputs with nothing to specialise on, and a call that they don't stand for runs the graph as it is.
"""

import gc
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._functorch import config as aot_config
from torch._guards import TracingContext, tracing

from torchtrace._backends import Backend, aot_cache, aot_inputs, aot_limits, aot_modes
from torchtrace._fx.builder import copy_graph
from torchtrace._fx.subgraphs import with_direct_calls

_AS_IN_EAGER = {
    "backward_pass_autocast": "off",  # backward() is called outside autocast, as PyTorch advises
    "donated_buffer": False,  # or retain_graph=True would be an error
}

requests = itertools.count()  # watched by aot_foreign


def compile_graph(compiler: Backend, gm: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
    """What `compiler` makes of `gm`, right for every call that the stub's guards let through."""
    next(requests)
    if aot_limits.needs_eager_autograd(gm) or aot_limits.has_unusual_writes(gm):
        return with_direct_calls(gm).forward
    aot_cache.redirect()
    aot_cache.redirect_headers()
    graph = copy_graph(gm.graph)  # compilers edit what they get
    final_modes = aot_modes.balance(graph)
    inputs = aot_inputs.Inputs(graph, example_inputs, gm.meta.get("fake_mode"))
    module = fx.GraphModule(gm, graph)
    module.meta["stub"] = gm.meta.get("stub")
    with tracing(TracingContext(inputs.fake_mode)), aot_config.patch(_AS_IN_EAGER):
        compiled = compiler(module, inputs.examples)
    gc.collect(1)  # compilers leave cycles of frames behind, and those of their callers hold the real inputs
    compiled = aot_modes.followed_by(final_modes, inputs.adapt(compiled))
    return aot_limits.where_valid(compiled, gm, example_inputs)
