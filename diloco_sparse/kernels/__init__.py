"""The loops over weights. Each call works on a table of chunks, whatever tensors they are from.

`reference` specifies each kernel in plain torch. `cpu` (numba) and `gpu` (Triton) are faster, and
give the same bits for all that islands share.
"""
