"""Python equivalents of functions written in C. They are never run: the tracer inlines them instead.

A stand-in covers the calls that succeed and the errors that programs catch. For anything else it calls
`unsupported`, or fails to bind its arguments, and the graph breaks so that the real function can run.
"""

from torchtrace._standins import (  # noqa: F401
    autograd,
    contexts,
    iterators,
    mappings,
    objects,
    ordering,
    protocols,
    sequences,
    text,
    transforms,
)
from torchtrace._standins.intrinsics import STAND_INS

__all__ = ["STAND_INS"]
