"""The source keeps the rules of docs/architecture.md."""
