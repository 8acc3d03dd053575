.PHONY: generate-sdk lint-sdk

generate: generate-sdk
lint: lint-sdk

generate-sdk: setup
	python scripts/generate_sync_client.py

lint-sdk: setup
	python scripts/generate_sync_client.py --check
