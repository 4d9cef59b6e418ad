"""Hybrid sharding and tensor parallelism give the run of one plain process, or an error."""
