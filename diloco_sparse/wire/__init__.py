"""Coding, framing, limits and sealing, as docs/reference/wire-format.md specifies them."""
