"""`torch.compile(backend="torchtrace")`, which runs Dynamo's graphs on "native"."""

import types
from collections.abc import Callable
from typing import Any

import torch

from torchtrace._backends.registry import NAME_IN_DYNAMO, native
from torchtrace._backends.settings import fields_for
from torchtrace._base.imports import after_import


def for_dynamo(
    gm: torch.fx.GraphModule,
    example_inputs: list[Any],
    mode: str | None = None,
    options: dict[str, Any] | None = None,
) -> Callable[..., Any]:
    fields = fields_for(native, mode, options)
    if fields["freezes_weights"]:
        from torchtrace._backends import freezing

        freezing.watch_optimizers()
    return native(gm, example_inputs, fields["uses_cuda_graphs"], fields["freezes_weights"])


def _list_in_dynamo(registry: Any) -> None:
    """The package's entry point does the same, but a checkout has none."""
    registry._BACKENDS.setdefault(NAME_IN_DYNAMO, types.SimpleNamespace(load=lambda: for_dynamo))


after_import("torch._dynamo.backends.registry", _list_in_dynamo)
