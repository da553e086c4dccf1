# yaml-language-server: $schema=/usr/share/fairlead/fairlead.schema.json
# Two or more balancers outside a cluster, for its API and its Services of type LoadBalancer.
# Every balancer can use this same file.
interface: eth0

services:
  - name: api
    vips: [198.18.0.100]
    port: 6443
    check: {type: https, path: /readyz}
    backends: [198.18.0.11, 198.18.0.12, 198.18.0.13]

kubernetes:
  # In a pod, remove this line to use the service account.
  kubeconfig: /etc/fairlead/kubeconfig
  pools:
    - name: default
      addresses: [198.18.0.200-198.18.0.220]
      vrrp: 51
    # Only for Services in `ingress` that have the annotation `fairlead/pool: reserved`.
    - name: reserved
      addresses: [198.18.0.240/29]
      vrrp: 51
      auto_assign: false
      namespaces: [ingress]

vrrp:
  - id: 51
    vips: [198.18.0.100]
    interval: 100ms

# To keep connections through a failover, put the same key on each balancer, and uncomment:
# sync:
#   key_file: /etc/fairlead/sync.key
