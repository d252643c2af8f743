"""The labels that Stower puts on what it makes."""

NODE, INSTANCE, FRAMEWORK = "stower.node", "stower.instance", "stower.framework"
CONTAINER, IMAGE = "stower.container", "stower.image"
ON_CONTAINERS = (NODE, INSTANCE, FRAMEWORK, CONTAINER, IMAGE)
OWNER = "stower.owner"  # On an ordinary user's networks and volumes.
POOL_TYPE, SPOT = "pool.type", "pool.spot"  # On the node of a machine that a pool has bought.
NETWORK_ID = "stower.id"
