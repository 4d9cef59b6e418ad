"""Each backend, whole, and the base that they share. Importing this imports none of their libraries."""
