"""The gRPC surface. No other part of the server imports grpc."""
