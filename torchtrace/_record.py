"""The name by which pickles know `Entry`."""

from torchtrace._capture.record import Entry

__all__ = ["Entry"]
