"""Rounds over collectives: through a torchft Manager, or a plain process group."""
