# What balancers outside the cluster need inside it. Apply it, and make their kubeconfig:
#
#   kubectl apply -f external.yaml
#   kubectl -n fairlead wait secret/fairlead-token --for=jsonpath='{.data.token}'
#   token=$(kubectl -n fairlead get secret fairlead-token -o jsonpath='{.data.token}' | base64 -d)
#   (umask 077; kubectl config view --minify --flatten > kubeconfig)
#   kubectl --kubeconfig kubeconfig config unset users
#   kubectl --kubeconfig kubeconfig config set-credentials fairlead --token="$token"
#   kubectl --kubeconfig kubeconfig config set-context --current --user=fairlead --namespace=fairlead
#
# Copy it to /etc/fairlead/kubeconfig on each balancer, and name it in `kubernetes.kubeconfig`.
---
apiVersion: v1
kind: Namespace
metadata: {name: fairlead}
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: fairlead, namespace: fairlead}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: fairlead}
rules:
  - {apiGroups: [""], resources: [services, nodes], verbs: [list, watch]}
  - {apiGroups: [""], resources: [services/status], verbs: [patch]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: fairlead}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: fairlead}
subjects:
  - {kind: ServiceAccount, name: fairlead, namespace: fairlead}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: fairlead, namespace: fairlead}
rules:
  # Through Leases the balancers find each other, and agree on which one assigns addresses.
  - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: [get, list, watch, create, update, delete]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {name: fairlead, namespace: fairlead}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: fairlead}
subjects:
  - {kind: ServiceAccount, name: fairlead, namespace: fairlead}
---
# The cluster fills in a token that does not expire. Deleting the Secret revokes it.
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: fairlead-token
  namespace: fairlead
  annotations: {kubernetes.io/service-account.name: fairlead}
