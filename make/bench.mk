.PHONY: bench

# SECTIONS="peers scale" runs only those.
bench: setup
	PYTHONPATH=tests python -m benchmarks $(SECTIONS)
