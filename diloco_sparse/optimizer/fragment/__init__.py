"""The arithmetic of a round on one fragment of the model: propose an update, then commit."""
