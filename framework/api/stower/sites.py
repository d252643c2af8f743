"""Sites: what each has free, and how many of each flavor that comes to."""

from stower.common.config.settings import SiteSettings
from stower.common.errors import StowerError, unknown
from stower.common.http.exchange import Request, Response
from stower.common.model.protocol import DOCKER
from stower.common.model.resources import NOTHING, Resources
from stower.common.runtime.waiting import paced
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import job_options
from stower.framework.api.translate.views import Json, room
from stower.framework.core.ledger import Account
from stower.framework.core.model.options import parse_names
from stower.framework.core.model.spec import Spec
from stower.framework.core.placement.filters import places, unsuited
from stower.framework.core.placement.need import Need


def check_named(context: RequestContext, spec: Spec) -> None:
    ledger = context.core.ledger
    if "stower.site" in spec.labels and ledger.complete:
        sold = (each.node.site for each in ledger.for_sale if each.node)
        known = {*ledger.sites, *context.settings.sites, *sold} - {""}
        for name in parse_names(spec.labels["stower.site"]):
            if name not in known and (ledger.sites or ledger.for_sale):
                raise StowerError(f"label stower.site: {unknown('site', name, known, True)}")


async def list_sites(context: RequestContext, request: Request) -> Response:
    ledger, settings = context.core.ledger, context.settings
    flavors = {name: job_options.flavor(settings, name).resources for name in settings.flavors}
    rows = []
    for name in sorted({*ledger.sites, *settings.sites}):
        site, accounts = settings.sites.get(name, SiteSettings()), list(ledger.sites.get(name, ()))
        free, disk, usable, counts = NOTHING, 0, 0, dict.fromkeys(flavors, 0)
        async for page in paced(context.reactor, accounts, lambda a: _offer(context, a, flavors)):
            for node_free, node_disk, node_counts in page:
                free, disk, usable = free + node_free, disk + node_disk, usable + 1
                counts = {flavor: counts[flavor] + node_counts[flavor] for flavor in counts}
        total = sum((each.book.capacity for each in accounts), NOTHING)
        whole_disk = sum(each.node.disk for each in accounts if each.node)
        row: Json = {"name": name, "region": site.region, "zone": site.zone, "labels": site.labels}
        row |= {"nodes": len(accounts), "usable": usable, "flavors": counts}
        rows.append(
            row | {"total": room(total) | {"disk": whole_disk}, "free": room(free) | {"disk": disk}}
        )
    return Response.of(rows)


def _offer(
    context: RequestContext, account: Account, flavors: dict[str, Resources]
) -> tuple[Resources, int, dict[str, int]] | None:
    """What a newcomer could have of a node. Room that is held for one that waits is not free."""
    runtimes = account.node.runtimes if account.node else ()
    need = Need(next(iter(runtimes), DOCKER), NOTHING)
    if unsuited(need, account):
        return None
    holds = context.core.planner.holds.on_node.get(account, ())
    free = account.book.free.beyond(sum((each.need.resources for each in holds), NOTHING))
    counts = {
        name: free.holds(size, places(Need(need.runtime, size), account))
        for name, size in flavors.items()
    }
    return free, account.free_disk, counts
