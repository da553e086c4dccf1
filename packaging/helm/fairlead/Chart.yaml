apiVersion: v2
name: fairlead
description: An eBPF load balancer for Services of type LoadBalancer on bare metal
type: application
version: 0.2.0
appVersion: 0.2.0
keywords: [load-balancer, bare-metal, ebpf, vrrp, bgp]
