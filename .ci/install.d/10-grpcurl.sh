# The protocol is tested with a real grpcurl.
conda_install grpcurl
