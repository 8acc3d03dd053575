"""The public names of the package."""

from sandyard._agent_messages import Answer
from sandyard._async.agent import AsyncAgent
from sandyard._async.client import AsyncClient
from sandyard._async.process import AsyncProcess
from sandyard._async.sandbox import AsyncSandbox
from sandyard._async.transport import AsyncTransport
from sandyard._async.tunnel import AsyncForward, AsyncTunnel
from sandyard._command import CommandOptions
from sandyard._endpoint import TLS
from sandyard._paths import FileChange, FileInfo
from sandyard._results import Chunk, Result
from sandyard._run import RunOptions
from sandyard._spec import SandboxOptions
from sandyard._sync.agent import Agent
from sandyard._sync.client import Client
from sandyard._sync.process import Process
from sandyard._sync.sandbox import Sandbox
from sandyard._sync.transport import Transport
from sandyard._sync.tunnel import Forward, Tunnel
from sandyard.errors import (
    Aborted,
    AgentError,
    AlreadyExists,
    DataLoss,
    DeadlineExceeded,
    FailedPrecondition,
    FileNotFound,
    GuestError,
    ImageError,
    InvalidArgument,
    NotFound,
    OutOfRange,
    PermissionDenied,
    ProviderError,
    ResourceExhausted,
    SandboxNotRunning,
    SandyardError,
    Unauthenticated,
    Unavailable,
    Unsupported,
)

__all__ = [
    "TLS",
    "Aborted",
    "Agent",
    "AgentError",
    "AlreadyExists",
    "Answer",
    "AsyncAgent",
    "AsyncClient",
    "AsyncForward",
    "AsyncProcess",
    "AsyncSandbox",
    "AsyncTransport",
    "AsyncTunnel",
    "Chunk",
    "Client",
    "CommandOptions",
    "DataLoss",
    "DeadlineExceeded",
    "FailedPrecondition",
    "FileChange",
    "FileInfo",
    "FileNotFound",
    "Forward",
    "GuestError",
    "ImageError",
    "InvalidArgument",
    "NotFound",
    "OutOfRange",
    "PermissionDenied",
    "Process",
    "ProviderError",
    "ResourceExhausted",
    "Result",
    "RunOptions",
    "Sandbox",
    "SandboxNotRunning",
    "SandboxOptions",
    "SandyardError",
    "Transport",
    "Tunnel",
    "Unauthenticated",
    "Unavailable",
    "Unsupported",
]
