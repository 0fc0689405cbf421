"""`SparseDiLoCo` and the rounds that it runs. Each folder imports only those below it.

protocol/   one round among the islands; start at `round.py`
loop/       the user's model and inner optimizers
state/      what all islands share, and what each keeps to itself
fragment/   the arithmetic of a round on one fragment: propose, then commit
"""
