# `make bench` compares with Inspect's Docker provider, which drives Compose.
conda_install docker-compose
