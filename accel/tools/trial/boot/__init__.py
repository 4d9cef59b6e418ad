"""Holds only `sitecustomize`, since a script can import whatever is here."""
