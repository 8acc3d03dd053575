"""Imports grpc for the rest of the package, set up for a program that starts others."""

import os

# With fork support, gRPC writes into the stderr of child processes, and can hang them.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

import grpc
import grpc.aio

__all__ = ["grpc"]
