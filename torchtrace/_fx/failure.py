"""Finds the operation at which a graph raises, for `csrc/frame/traceback.cpp`."""

from typing import Any

from torch import fx


class _Stepper(fx.Interpreter):
    node: Any = None

    def run_node(self, n: fx.Node) -> Any:
        self.node = n
        return super().run_node(n)


def first_failure(gm: fx.GraphModule, inputs: list[Any]) -> tuple[int, str] | None:
    """The id of the node that raises, and its message."""
    stepper = _Stepper(gm)
    stepper.extra_traceback = False
    try:
        stepper.run(*inputs)
    except Exception as error:
        return stepper.node.meta.node_id, str(error)
    return None
