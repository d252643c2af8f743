"""The master: knows every node's free room and decides which framework is offered it."""
