.PHONY: pin-agents stress-agents

pin: pin-agents
stress: stress-agents

stress-agents: setup
	SANDYARD_TEST_FULL_SIZE=1 pytest --timeout 900 tests/agents -k "silences or racing or docker_engine"

# The environments of the real agents that the tests deploy.
pin-agents: | $(BIN)/uv
	for name in a2a-0.2 a2a-0.3 a2a-1 agentenv-protocol; do \
	  uv pip compile --quiet --no-header --no-annotate --universal --python-version 3.11 \
	    requirements/$$name.in --output-file requirements/$$name.txt || exit; \
	done
