.PHONY: lint-integrations
INTEGRATIONS := clients/python/sandyard/integrations

# Checks the adapters' types against the real frameworks, each in the environment of its tests.
check-types-in = mypy --cache-dir build/mypy-$(1) --python-executable \
  "$$(PYTHONPATH=tests python -c 'import harness; print(harness.environment("$(1)", with_sandyard=True))')/bin/python"

lint-integrations: setup
	$(call check-types-in,frameworks) $(addprefix $(INTEGRATIONS)/,a2a_pack.py inspect_ai mcp.py openai_agents)
	$(call check-types-in,agentenv) $(INTEGRATIONS)/agentenv.py
