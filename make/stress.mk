.PHONY: stress

# The same tests as `make test` runs, at their full sizes and waits. SANDYARD_STRESS_SEED picks the faults' order.
stress: setup
	SANDYARD_TEST_FULL_SIZE=1 pytest --timeout 3000 -s --target local tests/stress tests/sandyard_conformance
