"""Tools that look into a graph or a run: pictures, dumps, and the search for NaNs."""
