"""One thin file for each outside tool. Import the one that you use by name."""
