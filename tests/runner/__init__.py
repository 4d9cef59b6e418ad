"""The runner, its hooks and the optimizer recipes give what a hand-written loop does."""
