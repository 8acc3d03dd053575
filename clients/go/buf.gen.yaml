# `make generate` runs this from this folder. tools/go.mod pins the plug-ins.
version: v2
clean: true
managed:
  enabled: true
  override:
    - file_option: go_package
      value: sandyard.invalid/go/gen
plugins:
  - local: [go, -C, tools, tool, protoc-gen-go]
    out: gen
    opt: module=sandyard.invalid/go/gen
  - local: [go, -C, tools, tool, protoc-gen-go-grpc]
    out: gen
    opt: module=sandyard.invalid/go/gen
