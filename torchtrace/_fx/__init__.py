"""Graphs as `torch.fx` has them: building one, its metadata, and the targets of its nodes."""
