"""Processes find each other, agree, and never hang."""
