"""Whole programs as single graphs: torch-level, ATen, or joint forward and backward.

`capture` traces, `lowering` turns the result into ATen, `calling` gives a graph its arguments and result,
`module` is the class of such graphs, `stored` is what their pickles hold, and `graphs` puts these together.
"""
