"""The driver for Kubernetes: nodes become offers, and tasks become pods that are already bound."""
