# The server, with sandboxes as containers beside it. docs/deployment.md says how to start it.
name: sandyard

services:
  server:
    image: ${SANDYARD_IMAGE:-sandyard:latest}
    build: ../..
    restart: unless-stopped
    environment:
      SANDYARD_TOKEN: ${SANDYARD_TOKEN:?set it to an admin token of 16 characters or more}
      SANDYARD_LISTEN: 0.0.0.0:7443
      # There is no TLS, so the port is published on loopback only.
      SANDYARD_INSECURE: "true"
      SANDYARD_PROVIDERS__DOCKER__DEFAULT_IMAGE: ${SANDBOX_IMAGE:-python:3.12-slim}
      SANDYARD_INGRESS__LISTEN: 0.0.0.0:7444
      SANDYARD_INGRESS__ALLOW_PLAINTEXT: "true"
      SANDYARD_INGRESS__PUBLIC_URL: http://127.0.0.1:7444
    ports:
      - 127.0.0.1:7443:7443
      - 127.0.0.1:7444:7444
    volumes:
      - state:/var/lib/sandyard
      - ${DOCKER_SOCKET:-/var/run/docker.sock}:/var/run/docker.sock
    group_add:
      - ${DOCKER_GROUP:?set it to the number of the group that owns the Docker socket}
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: [no-new-privileges]
    stop_grace_period: 30s

volumes:
  state:
