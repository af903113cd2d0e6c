"""What PyTorch's compiler settings, and its other tracers, ask of a call; see csrc/frame/stance.h."""

import dataclasses
import sys
from typing import Any

import torch
from torch.fx._symbolic_trace import is_fx_symbolic_tracing

from torchtrace._backends.registry import backend_for_compile
from torchtrace._capture.options import Options

KINDS = ("default", "force_eager", "eager_on_recompile", "fail_on_recompile", "eager_then_compile")


def read(stance: Any) -> tuple[int, bool]:
    """Its position among the kinds, and whether it forces a backend."""
    kind = stance.stance.removeprefix("aot_")
    if kind not in KINDS:
        raise RuntimeError(f"unknown stance {stance.stance!r}; the known ones are {', '.join(KINDS)}")
    return KINDS.index(kind), stance.backend is not None


def forced(options: Options) -> Options:
    backend = backend_for_compile(sys.modules["torch._dynamo.eval_frame"]._stance.backend)
    return dataclasses.replace(
        options, backend=backend, backend_settings={}, uses_cuda_graphs=True, freezes_weights=False
    )


def is_under_other_tracer() -> bool:
    return bool(torch.compiler.is_exporting() or is_fx_symbolic_tracing() or torch.jit.is_tracing())
