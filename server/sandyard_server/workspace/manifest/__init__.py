"""Manifests: files, accounts and variables, put into a sandbox all or nothing."""
