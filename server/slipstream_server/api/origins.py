"""Which web pages may use the server.

Any page can make its visitor's browser send requests to a loopback or private address. The browser
names the page in `Origin`. If the page's own name has been pointed at us (DNS rebinding), the
browser takes us for that site, and only `Host` shows it.
"""

import ipaddress
import re

from slipstream_server.config.options import ServerOptions
from slipstream_server.errors import InvalidRequest

_AUTHORITY = re.compile(r"(?:\[(?P<address>[^\]]+)\]|(?P<name>[^:]+?)\.?)(?::\d*)?")


def allowed_names(options: ServerOptions) -> tuple[str, ...]:
    """A hostile page lacks the API key, so a server with a key accepts any Host by default."""
    if options.api_key and not options.allowed_hosts:
        return ("*",)
    return (*options.allowed_hosts, "localhost", options.host.lower().removesuffix("."))


def check_site(options: ServerOptions, host: str, origin: str | None) -> None:
    """Takes the two headers. Only a browser sends `Origin`, and a browser always sends `Host`."""
    host = host.lower()
    if host and not _is_ours(host, allowed_names(options)):
        raise InvalidRequest(
            f"this server does not answer to the Host {host!r}; "
            "its operator can add the name to --allowed-hosts",
            code="host_not_allowed",
        )
    if origin is None or options.api_key or "*" in options.allowed_origins:
        return
    # Our own /docs page has the origin that it asks for, whatever port a tunnel gave it.
    if origin.lower() not in (*options.allowed_origins, f"http://{host}", f"https://{host}"):
        raise InvalidRequest(
            f"pages from the Origin {origin!r} may not use this server; "
            "its operator can add the origin to --allowed-origins",
            code="origin_not_allowed",
        )


def _is_ours(host: str, names: tuple[str, ...]) -> bool:
    if "*" in names:
        return True
    if not (parts := _AUTHORITY.fullmatch(host)):
        return False
    if parts["name"] in names:
        return True
    try:  # No site can point an address at us, and probes and scrapers ask by address.
        ipaddress.ip_address(parts["address"] or parts["name"])
    except ValueError:
        return False
    return True
