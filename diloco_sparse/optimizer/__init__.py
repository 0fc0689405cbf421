"""`SparseDiLoCo` and the rounds that it runs. Each folder imports only those below it.

bucket/      the transport through an object store
collective/  the transport through torchft or a process group
protocol/    one round among the islands, on either transport; start at `round.py`
loop/        the user's model and inner optimizers
state/       what all islands share, and what each keeps to itself
fragment/    the arithmetic of a round on one fragment: propose, then commit
"""
