GUEST_SOURCES := $(wildcard server/guest/*.c server/guest/*.h)

.PHONY: guest dist

setup guest: $(VENV)/guest-built

$(VENV)/guest-built: $(GUEST_SOURCES) hatch_build.py | $(VENV)/installed
	$(BIN)/python hatch_build.py
	touch $@

# The wheel holds a guest for each architecture, so installing it needs no compiler.
dist: setup
	SANDYARD_GUEST_ARCHES=amd64,arm64 $(BIN)/python -m build --installer uv
