"""`SparseDiLoCo`: its schedule, its rounds, and the state that they change."""
