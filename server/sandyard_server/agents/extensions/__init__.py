"""AgentEnv's extensions: plain JSON over HTTP, at endpoints that an agent's card names."""
