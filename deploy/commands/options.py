"""Options that several families of commands take."""

import os

import click

from oncemap.cache.inventory import Inventory
from oncemap.cache.local_tier import user_cache_folder
from oncemap.cache.store import Cache
from oncemap.deploy.local.state import LocalCluster

address_option = click.option(
    "--address",
    metavar="URL",
    help="The Jobs API, such as http://head:8265. By default RAY_API_SERVER_ADDRESS, "
    "or port 8265 of the host in RAY_ADDRESS, or the local cluster.",
)

cache_option = click.option(
    "--cache", "place", metavar="URL", help="By default ONCEMAP_CACHE, or else the local cluster's, or else your own."
)


def inventory_of(place: str | None) -> Inventory:
    place, local = place or os.environ.get("ONCEMAP_CACHE"), LocalCluster.load()
    # Another server may have a bucket of the same name.
    if local and (
        not place or (place == local.cache_url and os.environ.get("AWS_ENDPOINT_URL") in (None, local.s3_url))
    ):
        local.use()
        place = local.cache_url
    return Inventory(Cache(place or user_cache_folder()))
