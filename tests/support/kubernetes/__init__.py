"""A real etcd, kube-apiserver and kube-scheduler, and a stand-in for the kubelets."""
