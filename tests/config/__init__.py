"""Settings are read as people write them."""
