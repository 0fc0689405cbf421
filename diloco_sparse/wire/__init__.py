"""Numbers <-> bytes: coding, framing, limits and sealing. docs/wire-format.md is the spec."""
