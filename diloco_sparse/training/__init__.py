"""The training program behind the commands: config, data, the loop, processes and reports."""
