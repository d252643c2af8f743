"""Sites: what each has free, and how many of each flavor that comes to."""

from collections import Counter

from stower.common.config.settings import SiteSettings
from stower.common.http.exchange import Request, Response
from stower.common.model.resources import NOTHING
from stower.common.runtime.waiting import paced
from stower.framework.api.server.request_context import RequestContext
from stower.framework.api.translate import job_options
from stower.framework.api.translate.views import Json, room


async def list_sites(context: RequestContext, request: Request) -> Response:
    names = sorted({*context.queries.nodes.sites(), *context.settings.sites})
    return Response.of([await _row(context, name) for name in names])


async def _row(context: RequestContext, name: str) -> Json:
    queries, settings = context.queries.nodes, context.settings
    flavors = {each: job_options.flavor(settings, each).resources for each in settings.flavors}
    site, nodes = settings.sites.get(name, SiteSettings()), queries.in_site(name)
    free, free_disk, usable, counts = NOTHING, 0, 0, Counter(dict.fromkeys(flavors, 0))
    async for page in paced(context.reactor, nodes, lambda n: queries.opening(n.name, flavors)):
        for opening in page:
            free += opening.free
            free_disk += opening.disk
            usable += 1
            counts.update(opening.flavors)
    total = sum((node.capacity for node in nodes), NOTHING)
    return {
        "name": name,
        "region": site.region,
        "zone": site.zone,
        "labels": site.labels,
        "nodes": len(nodes),
        "usable": usable,
        "flavors": dict(counts),
        "total": room(total) | {"disk": sum(node.disk for node in nodes)},
        "free": room(free) | {"disk": free_disk},
    }
