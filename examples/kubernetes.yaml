# The least rights with which `stower framework --driver kubernetes` works.
# Its pods go in the namespace `stower`. See docs/drivers.md.
apiVersion: v1
kind: Namespace
metadata:
  name: stower
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: stower
  namespace: stower
---
# A node's free room is what all of its pods leave, whoever they belong to.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: stower
rules:
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: stower
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: stower}
subjects:
  - {kind: ServiceAccount, name: stower, namespace: stower}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: stower
  namespace: stower
rules:
  # A stop patches the pod's deadline, so that its log stays.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, patch, delete]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  # A WebSocket takes `get`, and from Kubernetes 1.35 on `create` too.
  - apiGroups: [""]
    resources: [pods/attach, pods/exec]
    verbs: [get, create]
  # Policies keep one user's pods from reaching another's, except at published ports.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: stower
  namespace: stower
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: stower}
subjects:
  - {kind: ServiceAccount, name: stower, namespace: stower}
