"""How islands reach one another. A transport sees bytes and hellos, and never the model.

base.py         what a transport must do, and what it may ask of an island
quorum.py       who is in a round, which all transports decide by the same function
collective.py   islands that are connected to one another, by `process_group.py` or `torchft.py`
bucket*.py      islands that share only an object store
"""
