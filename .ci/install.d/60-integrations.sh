# The frameworks make accounts with these, which the tests copy into their image.
apt_install adduser passwd
# `make bench` compares with Inspect's Docker provider, which drives Compose.
conda_install docker-compose
