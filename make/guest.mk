GUEST_SOURCES := $(wildcard server/guest/*.c server/guest/*.h)
CLANG_FORMAT := $(BIN)/clang-format --style=file:server/guest/.clang-format
GUEST_WARNINGS := -Wall -Wextra -Wconversion -Wshadow -Wformat=2 -Wstrict-prototypes -Wmissing-prototypes -Wvla

.PHONY: guest dist lint-guest format-guest

setup guest: $(VENV)/guest-built

$(VENV)/guest-built: $(GUEST_SOURCES) hatch_build.py | $(VENV)/installed
	$(BIN)/python hatch_build.py
	touch $@

# The wheel holds a guest for each architecture, so installing it needs no compiler.
dist: setup
	SANDYARD_GUEST_ARCHES=amd64,arm64 $(BIN)/python -m build --installer uv

lint: lint-guest
format: format-guest

lint-guest: setup
	$(CLANG_FORMAT) --dry-run --Werror $(GUEST_SOURCES) tests/guest/*.c
	$(CC) -std=gnu11 -fsyntax-only -Werror $(GUEST_WARNINGS) server/guest/*.c

format-guest: setup
	$(CLANG_FORMAT) -i $(GUEST_SOURCES) tests/guest/*.c
