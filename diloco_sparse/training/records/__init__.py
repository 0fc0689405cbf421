"""What a run writes down: its folder, metrics and summary."""
