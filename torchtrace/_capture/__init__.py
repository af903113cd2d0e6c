"""The decorator, and the way of a traced graph through the passes and the backend to its stub."""
