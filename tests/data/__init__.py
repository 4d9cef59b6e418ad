"""Every sample is dealt to exactly one process."""
