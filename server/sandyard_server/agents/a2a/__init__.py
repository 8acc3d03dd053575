"""A client for A2A's JSON-RPC binding, in versions 0.2, 0.3 and 1.0. It trusts no agent."""
