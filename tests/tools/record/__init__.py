"""`record` and `accel diff` name each planted fault at its update, and pass one run however it is split."""
