"""Each folder says what its tests prove. docs/architecture.md says how to run them."""
