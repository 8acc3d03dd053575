"""The process that forks sandboxes. It has one thread and imports only the standard library.

The server starts it as a top-level package, so imports in here are relative and never reach outside.
"""
