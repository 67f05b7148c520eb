"""Whether a request stays on this machine."""

import ipaddress


def is_loopback(host: str) -> bool:
    """Whether a URL's host, given without brackets, is `localhost` or a loopback address."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
