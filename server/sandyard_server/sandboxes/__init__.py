"""Sandboxes: records, lifecycle, commands and logs."""
