"""A sandbox client for the OpenAI Agents SDK: `SandboxRunConfig(client=SandyardClient())`."""

from sandyard.integrations._settings import SandboxSettings
from sandyard.integrations.openai_agents._client import SandyardClient, SandyardOptions
from sandyard.integrations.openai_agents._session import SandyardSession, SandyardSessionState

__all__ = ["SandboxSettings", "SandyardClient", "SandyardOptions", "SandyardSession", "SandyardSessionState"]
