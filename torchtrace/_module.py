"""The name by which pickles know `restore`."""

from torchtrace._capture.module import restore

__all__ = ["restore"]
