"""Publishers and followers, and the store between them."""
