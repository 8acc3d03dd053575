"""A2A agents: their definitions, their instances, and the ways to talk to them."""
