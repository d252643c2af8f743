"""Resources as a Counter, by name, role and port number. Scalars are in thousandths."""

from collections import Counter


def bag(cpus=0, mem=0, gpus=0, ports=(), role="*"):
    scalars = {"cpus": cpus, "mem": mem, "gpus": gpus}
    amounts = {(name, role, None): round(value * 1000) for name, value in scalars.items()}
    return +Counter(amounts | {("ports", role, number): 1 for number in ports})


def read(resources):
    """As from a framework with RESERVATION_REFINEMENT. Raises ValueError."""
    found = Counter()
    for each in resources:
        if "role" in each or "reservation" in each:
            raise ValueError("Resource.role must not be set with reservation refinement")
        role = each["reservations"][-1]["role"] if each.get("reservations") else "*"
        if each.get("reservations", []) != _reservations(role):
            raise ValueError("A reservation differs from the offered one")
        if each["type"] == "RANGES":
            for span in each["ranges"]["range"]:
                found += bag(ports=range(span["begin"], span["end"] + 1), role=role)
        elif each["name"] == "gpus" and each["scalar"]["value"] % 1:
            raise ValueError("The 'gpus' resource must be an unsigned integer")
        else:
            found[each["name"], role, None] += round(each["scalar"]["value"] * 1000)
    return +found


def show(resources, allocated_to=None):
    shown = {}
    for (name, role, port), amount in sorted(resources.items(), key=lambda pair: pair[0][2] or 0):
        entry = shown.setdefault((name, role), {"name": name, "reservations": _reservations(role)})
        entry |= {"allocation_info": {"role": allocated_to}} if allocated_to else {}
        if port is None:
            entry |= {"type": "SCALAR", "scalar": {"value": amount / 1000}}
            continue
        entry["type"], spans = "RANGES", entry.setdefault("ranges", {"range": []})["range"]
        if spans and spans[-1]["end"] == port - 1:
            spans[-1]["end"] = port
        else:
            spans.append({"begin": port, "end": port})
    return list(shown.values())


def amount(resources, name):
    return sum(value for key, value in resources.items() if key[0] == name) / 1000


def for_role(resources, role):
    return Counter(
        {k: v for k, v in resources.items() if k[1] == "*" or f"{role}/".startswith(f"{k[1]}/")}
    )


def _reservations(role):
    return [] if role == "*" else [{"type": "DYNAMIC", "role": role, "principal": "operator"}]
