"""`shard_optimizer`, or ZeRO-1: the weights stay whole, and each process keeps and steps a part of their state."""
