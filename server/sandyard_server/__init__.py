"""The Sandyard server."""

import os

# gRPC's fork handlers can hang a child or write into its stderr. This must precede its import.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
