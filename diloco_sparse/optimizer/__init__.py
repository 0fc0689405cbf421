"""`SparseDiLoCo` and the rounds that it runs. docs/internals.md follows one through these files."""
