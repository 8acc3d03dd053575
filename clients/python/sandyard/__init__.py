"""The Python client for Sandyard."""
