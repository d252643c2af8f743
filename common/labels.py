"""The labels that Stower puts on what it makes on an engine."""

NODE, INSTANCE, FRAMEWORK = "stower.node", "stower.instance", "stower.framework"
CONTAINER, IMAGE = "stower.container", "stower.image"
ON_CONTAINERS = (NODE, INSTANCE, FRAMEWORK, CONTAINER, IMAGE)
OWNER = "stower.owner"  # On an ordinary user's networks and volumes.
NETWORK_ID = "stower.id"
