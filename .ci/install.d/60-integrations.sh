# The frameworks make accounts with these, which the tests copy into their image.
apt_install adduser passwd
