"""Sandboxes at Agent37, a hosted vendor."""

from sandyard_server.providers.agent37.provider import Agent37Provider

__all__ = ["Agent37Provider"]
