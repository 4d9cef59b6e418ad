"""What every backend starts from."""
