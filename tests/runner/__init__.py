"""The runner and its hooks give what a hand-written loop does."""
