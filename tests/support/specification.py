"""The Docker Engine API's specification, which `make tools` unpacks from Debian's docker-doc."""

import functools
import gzip

import jsonschema
import yaml

from tests.support.tools import ROOT, missing

VERSION = "1.51"


@functools.cache
def specification():
    path = ROOT / f"build/specification/v{VERSION}.yaml.gz"
    if not path.exists():
        missing(f"{path.name} in build/specification (see `make tools`)")
    with gzip.open(path) as file:
        found = yaml.load(file, yaml.CSafeLoader)
    # It types the values of a volume's status as objects, while its own example has a string.
    del found["definitions"]["Volume"]["properties"]["Status"]["additionalProperties"]
    return found


def routes():
    """Return every method and path."""
    paths = specification()["paths"]
    return [(method.upper(), path) for path, methods in paths.items() for method in methods]


def answer_of(route, status):
    method, path = route.split()
    return specification()["paths"][path][method.lower()]["responses"][status]


def violations(route, status, answer):
    """Return where an answer breaks its schema, and how."""
    schema = answer_of(route, status)["schema"] | {"definitions": specification()["definitions"]}
    errors = jsonschema.Draft4Validator(schema).iter_errors(answer)
    return {f"{each.json_path}: {each.message[:200]}" for each in errors if not _is_unset(each)}


def _is_unset(error):
    """An engine is written in Go, where an unset list or map is null, and an unset word is ""."""
    if error.validator == "enum":
        return error.instance == ""
    may_be_null = error.schema.get("x-nullable") or error.schema.get("type") in ("array", "object")
    return error.instance is None and may_be_null


def promised(definition):
    """Return the names of all fields of a definition, whether it requires them or not."""
    return set(specification()["definitions"][definition]["properties"])
