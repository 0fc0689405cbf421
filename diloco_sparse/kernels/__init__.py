"""The loops over weights. Each call works on a table of chunks, whatever tensors they are from.

`cpu` (numba) and `gpu` (Triton) have the same kernels. No multiply is fused with an add, so that
they give the same bits. Only the own outer step's products, and estimates, may round differently.
"""
