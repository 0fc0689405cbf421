"""What the commands need: config, data, the loop, local processes, reports and site checks."""
