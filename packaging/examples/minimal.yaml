# yaml-language-server: $schema=/usr/share/fairlead/fairlead.schema.json
# One balancer in front of three API servers, which need no preparation.
interface: eth0
services:
  - name: api
    vips: [198.18.0.100]
    port: 6443
    check: {type: https, path: /readyz}
    backends: [198.18.0.11, 198.18.0.12, 198.18.0.13]
