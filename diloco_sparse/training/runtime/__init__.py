"""What a training process is given, and how it is stopped."""
