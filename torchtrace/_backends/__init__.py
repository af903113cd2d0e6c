"""The backends by name, and the adapters to AOTAutograd."""
