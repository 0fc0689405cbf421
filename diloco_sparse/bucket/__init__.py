"""A run's objects in a bucket, and the list of who is there. `optimizer/bucket` runs the rounds."""
