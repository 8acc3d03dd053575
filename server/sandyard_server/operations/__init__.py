"""What an operator runs a server with: pools, metrics, traces and backups."""
