"""How the simulator's checks fail."""


class Violation(AssertionError):
    def __init__(self, message, subject=""):
        super().__init__(message)
        self.subject = subject  # What to tell the story of.


def require(condition, message, subject=""):
    if not condition:
        raise Violation(message, subject)


def name_of(container):
    return container.rpartition(".")[0] or container
