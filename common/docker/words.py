"""Options that Docker takes as a list of words, or as one word alone."""

Words = list[str] | str | None


def words(value: Words) -> list[str]:
    return [value] if isinstance(value, str) else list(value or ())
