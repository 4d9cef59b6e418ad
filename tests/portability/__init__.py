"""What must also hold on Windows and macOS."""
