"""Capture PyTorch programs as graphs."""

import torch  # noqa: F401
