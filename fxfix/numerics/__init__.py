"""The one answer to "are these results equal"."""
