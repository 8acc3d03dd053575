"""Tests that every provider must pass."""
