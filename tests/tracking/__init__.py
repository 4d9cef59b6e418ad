"""Metrics reach each tracker once, also across a resume, and a tracker that fails only warns."""
