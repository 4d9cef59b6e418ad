"""Which processes there are, and how they talk: the topology, the communicator and its transports."""
