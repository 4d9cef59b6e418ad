"""Format 2, in which each process writes its own shards and reads what it needs, on storage that all share."""
