"""The asynchronous client. `make generate` derives the synchronous one from it."""
