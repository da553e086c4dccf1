# The chart renders packaging/kubernetes/fairlead.yaml from these values.
# After a change, run: FAIRLEAD_REGENERATE=1 cargo xtask lint
createNamespace: true
pools:
  - name: default
    addresses: [198.18.0.200-198.18.0.220]
sync:
  existingSecret: fairlead-sync
