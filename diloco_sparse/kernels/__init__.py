"""The loops over weights.

`reference` specifies each kernel in plain torch. `cpu` (numba) and `gpu` (Triton) are faster and
give the same bits.
"""
