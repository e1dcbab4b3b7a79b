"""The processes that play, and how episodes are dealt out to them."""
