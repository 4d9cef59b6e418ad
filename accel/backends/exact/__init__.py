"""`bitwise`: the same bits on any split."""
