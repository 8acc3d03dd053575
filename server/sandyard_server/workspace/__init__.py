"""A sandbox's files: file calls, archives, patches, manifests and mounts."""
