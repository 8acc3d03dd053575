# Required: the image that the repository's Dockerfile builds, with a tag or digest that never moves.
image: ""
# Names of pull secrets. Sandboxes use them too, so they must exist in both namespaces.
pullSecrets: []

# Set one of the two: a kubernetes.io/tls Secret, or plain text inside the cluster.
tlsSecret: ""
insecure: false
# A Secret whose key `token` holds the admin token. Empty makes one.
tokenSecret: ""

sandboxes:
  # Empty means RELEASE-sandboxes. The server can do nothing outside it.
  namespace: ""
  createNamespace: true
  # `initContainer` copies the guest from the server's image. `configMap` is quicker; see docs/kubernetes.md.
  guestDelivery: initContainer

# The server's config file, laid over what the chart sets. For example:
#   providers: {kubernetes: {runtime_class: gvisor, isolation: user_space_kernel}}
config: {}

state:
  size: 20Gi
  storageClass: ""
  existingClaim: ""

serviceType: ClusterIP
resources:
  requests: {cpu: 250m, memory: 512Mi}
env: []
volumes: []
volumeMounts: []
nodeSelector: {}
tolerations: []
