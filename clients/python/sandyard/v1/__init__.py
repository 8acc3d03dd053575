"""Stubs generated from `protos/sandyard/v1`."""
