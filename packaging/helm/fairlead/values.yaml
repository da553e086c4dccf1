# `cargo xtask image` builds the image. Push it to a registry that the nodes can reach.
image:
  repository: localhost/fairlead
  tag: latest
  pullPolicy: IfNotPresent
imagePullSecrets: []

# The addresses that Services get, as under `kubernetes.pools` in Fairlead's configuration:
#   - name: default
#     addresses: [198.18.0.200-198.18.0.220]
# Unless `bgp` is set, a pool that names no VRRP group follows the one below.
pools: []

# The loadBalancerClass to serve. Empty serves the Services that have none.
class: ""

# Takes any key of a VRRP group. The id must be unique on the segment, and every balancer must be
# on that segment.
vrrp:
  id: 51
  version: 3
  interval: 100ms
  preempt: false

# Fairlead's `bgp` section, which routes the pools:
#   asn: 64512
#   neighbors: [{address: 198.18.0.1}]
bgp: {}

# With sync, connections survive a failover. The balancers find each other through Leases.
sync:
  enabled: true
  # A Secret whose `key` has at least 16 characters. Without one the chart makes a key, and
  # `helm upgrade` keeps it. `helm template` and Argo CD cannot read it back, so they need this.
  existingSecret: ""

# Any further keys of Fairlead's configuration, merged over those above. Quote the word "off".
config: {}

# A whole configuration file, in place of `pools`, `class`, `vrrp`, `bgp` and `config`:
#   --set-file configFile=fairlead.yaml
# If it has no `sync` section, it gets the one above.
configFile: ""

# Names of Secrets whose keys become files beside the configuration, for keys such as `password_file`.
secrets: []

# Which nodes are balancers. Every node is a backend, whether or not it is a balancer.
nodeSelector:
  kubernetes.io/os: linux
tolerations:
  - operator: Exists

resources:
  requests: {cpu: 50m, memory: 256Mi}

# Further environment variables of the balancers.
env: []

# Nodes that are not on the balancers' segment are reached by a tunnel, which the receiver ends.
# It has a DaemonSet of its own, since those nodes are not balancers.
receiver:
  enabled: false
  nodeSelector:
    kubernetes.io/os: linux
  tolerations:
    - operator: Exists
  resources:
    requests: {cpu: 5m, memory: 64Mi}

# Adds SecurityContextConstraints that allow the pods what they ask for.
openshift: false

# Adds the Namespace, with the labels that admit privileged pods. It is for `helm template`:
# `helm install` needs the namespace to exist already.
createNamespace: false
