# Python stubs. Each other client has a template of its own in its folder.
version: v2
plugins:
  - protoc_builtin: python
    protoc_path: [python, -m, grpc_tools.protoc]
    out: clients/python
  - local: protoc-gen-mypy
    out: clients/python
    opt: quiet
  - local: [python, scripts/protoc_gen_grpc_python.py]
    out: clients/python
  - local: protoc-gen-mypy_grpc
    out: clients/python
    opt: quiet
