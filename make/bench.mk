.PHONY: bench pin-benchmarks

pin: pin-benchmarks

pin-benchmarks: | $(BIN)/uv
	uv pip compile --quiet --no-header --no-annotate --python-version 3.11 --extra kubernetes \
	  pyproject.toml requirements/benchmarks.in --output-file requirements/benchmarks.txt

# SECTIONS="peers scale" runs only those.
bench: setup
	PYTHONPATH=tests python -m benchmarks $(SECTIONS)
