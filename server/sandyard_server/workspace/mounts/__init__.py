"""Where a sandbox's workspace comes from, and the storage that is attached to it."""
