from sandyard_conformance.online import internet, online, online_server, online_yard, site  # noqa: F401
