"""One round among the islands: the handshake, the heal, the all-reduce and the vote."""
