"""Coding, framing, limits and sealing, as docs/reference/formats.md specifies them."""
