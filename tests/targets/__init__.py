"""The providers that the conformance suite runs on. Each module lists its own in TARGETS."""
