"""The commands that train. They use only the public names of `diloco_sparse`."""
