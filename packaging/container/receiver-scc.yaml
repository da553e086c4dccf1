# For OpenShift: allows the pods of receiver.yaml what they ask for, and no more.
apiVersion: security.openshift.io/v1
kind: SecurityContextConstraints
metadata:
  name: fairlead-receiver
users: ["system:serviceaccount:fairlead:fairlead-receiver"]
priority: null
allowHostDirVolumePlugin: true
allowHostNetwork: true
allowHostIPC: false
allowHostPID: false
allowHostPorts: false
allowPrivilegedContainer: false
allowedCapabilities: [BPF, NET_ADMIN, PERFMON, SYS_ADMIN]
defaultAddCapabilities: []
requiredDropCapabilities: []
readOnlyRootFilesystem: true
runAsUser: {type: RunAsAny}
seLinuxContext: {type: RunAsAny}
fsGroup: {type: RunAsAny}
supplementalGroups: {type: RunAsAny}
volumes: [configMap, hostPath, projected]
