"""Names of images, in the form in which an engine lists them."""


def split_name(name: str) -> tuple[str, str]:
    """Return the repository, and any tag or digest together with its separator."""
    name, at, digest = name.partition("@")
    repository, colon, tag = name.rpartition(":")
    if not colon or "/" in tag:
        repository = name
        colon = ""
        tag = ""
    for prefix in ("docker.io/", "index.docker.io/"):
        repository = repository.removeprefix(prefix)
    if repository.count("/") == 1:
        repository = repository.removeprefix("library/")
    return repository, f"@{digest}" if at else f"{colon}{tag}"


def full_name(name: str, tag: str = "") -> str:
    """Return a name with a tag or digest. As in the Engine API, `tag` may be a digest."""
    repository, version = split_name(name)
    if tag:
        version = f"@{tag}" if ":" in tag else f":{tag}"
    return repository + (version or ":latest")


def is_image_id(reference: str) -> bool:
    return reference.startswith("sha256:")
