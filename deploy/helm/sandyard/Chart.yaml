apiVersion: v2
name: sandyard
description: Isolated sandboxes and A2A agents behind one gRPC service
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
