"""What the tests share: worker pools, commands, small models, and stand-ins for Apex and for XLA's sums."""
