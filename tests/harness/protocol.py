"""Calls any RPC from its descriptor, for tests that walk the whole protocol."""

import grpc
from google.protobuf import message_factory

from sandyard_server.rpc.server import services

METHODS = {method.name: method for service in services() for method in service.methods}


def request_class(method):
    return message_factory.GetMessageClass(method.input_type)


def call(channel, method, requests, token=None, timeout=60, most_replies=1):
    """Returns the status code's name, its text and the replies. A stream that goes on counts as OK."""
    path = f"/{method.containing_service.full_name}/{method.name}"
    metadata = [("authorization", f"Bearer {token}")] if token else []
    data = [request.SerializeToString() for request in requests]
    stream = channel.stream_stream(path)(iter(data), metadata=metadata, timeout=timeout)
    replies = []
    try:
        for reply in stream:
            replies.append(message_factory.GetMessageClass(method.output_type).FromString(reply))
            if method.server_streaming and len(replies) >= most_replies:
                stream.cancel()
                break
    except grpc.RpcError as error:
        return error.code().name, error.details(), replies
    return "OK", "", replies
