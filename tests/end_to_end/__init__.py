"""The product works as users get and start it. These are slow, so only `make test-all` runs them."""
