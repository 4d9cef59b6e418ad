"""What only one backend does."""
