"""A run resumes exactly, and no checkpoint is lost."""
