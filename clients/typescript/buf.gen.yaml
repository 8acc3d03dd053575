# `make generate` runs this from this folder. package-lock.json pins the plug-in.
version: v2
clean: true
plugins:
  - local: node_modules/.bin/protoc-gen-es
    out: src/gen
    opt: [target=ts, import_extension=js]
