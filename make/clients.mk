TYPESCRIPT := clients/typescript
NODE_MODULES := $(TYPESCRIPT)/node_modules/.package-lock.json
NODE_BIN := $(CURDIR)/$(TYPESCRIPT)/node_modules/.bin
# Without the protos' comments, which docs/api.md has, the stubs are much smaller.
generate-stubs = buf build --exclude-source-info -o - | (cd clients/$(1) && buf generate - --output $(2))

.PHONY: lint-breaking $(foreach verb,generate lint format,$(verb)-typescript $(verb)-go)

generate: generate-typescript generate-go
lint: lint-breaking lint-typescript lint-go
format: format-typescript format-go

lint-breaking: setup
	scripts/check_breaking.sh

ifeq ($(and $(shell command -v node),$(shell command -v npm)),)
generate-typescript lint-typescript format-typescript:
	@echo "skipped $@: it needs node and npm"
else
$(NODE_MODULES): $(TYPESCRIPT)/package.json $(TYPESCRIPT)/package-lock.json
	cd $(TYPESCRIPT) && npm ci --ignore-scripts --no-audit --no-fund --prefer-offline
	touch $@

generate-typescript: setup $(NODE_MODULES)
	$(call generate-stubs,typescript,.)

lint-typescript: setup $(NODE_MODULES)
	$(call generate-stubs,typescript,$(CURDIR)/build/typescript)
	diff -r build/typescript/src/gen $(TYPESCRIPT)/src/gen
	cd $(TYPESCRIPT) && $(NODE_BIN)/biome ci --error-on-warnings && $(NODE_BIN)/tsc

format-typescript: $(NODE_MODULES)
	cd $(TYPESCRIPT) && $(NODE_BIN)/biome check --write
endif

ifeq ($(shell command -v go),)
generate-go lint-go format-go:
	@echo "skipped $@: it needs go"
else
generate-go: setup
	$(call generate-stubs,go,.)

lint-go: setup
	$(call generate-stubs,go,$(CURDIR)/build/go)
	diff -r build/go/gen clients/go/gen
	cd clients/go && changes=$$(gofmt -d .) && test -z "$$changes" || { echo "$$changes"; exit 1; }
	cd clients/go && go vet ./...

format-go:
	gofmt -w clients/go
endif
