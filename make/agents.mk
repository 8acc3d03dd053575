.PHONY: pin-agents

pin: pin-agents

# The environments of the real agents that the tests deploy.
pin-agents: | $(BIN)/uv
	for name in a2a-0.2 a2a-0.3 a2a-1 agentenv-protocol; do \
	  uv pip compile --quiet --no-header --no-annotate --universal --python-version 3.11 \
	    requirements/$$name.in --output-file requirements/$$name.txt || exit; \
	done
