#!/opt/sandyard/bin/python
"""The image's health check. It asks on the state folder's socket, which needs neither TLS nor a token."""

import os
import sys

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc

with grpc.insecure_channel(f"unix://{os.environ['SANDYARD_STATE_DIR']}/sandyard.sock") as channel:
    try:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=5)
    except grpc.RpcError as error:
        sys.exit(error.details())
sys.exit(reply.status != reply.SERVING)
