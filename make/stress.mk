.PHONY: stress
FULL_SIZE := SANDYARD_TEST_FULL_SIZE=1 pytest --timeout 3000 --target local

# The same tests as `make test` runs, at their full sizes and waits. SANDYARD_STRESS_SEED picks the faults' order.
stress: setup
	$(FULL_SIZE) -s tests/stress/test_faults.py
	$(FULL_SIZE) -n 4 --ignore tests/stress/test_faults.py tests/stress tests/sandyard_conformance
