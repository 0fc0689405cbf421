"""One round among the islands: the handshake, the heal, the exchange and the vote."""
