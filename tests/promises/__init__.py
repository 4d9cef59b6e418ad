"""What was released keeps working: the public interface, and every checkpoint format."""
