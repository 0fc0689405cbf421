"""Named tensors as bytes, in memory and in safetensors files."""
