import urllib.error
import urllib.request

from prometheus_client.parser import text_string_to_metric_families

HTTP = urllib.request.build_opener(urllib.request.ProxyHandler({}))
"""Ignores the machine's proxy, which could not reach loopback."""


def get(port, path):
    """The status and body, or (None, "") if nothing listens."""
    try:
        with HTTP.open(f"http://127.0.0.1:{port}{path}", timeout=30) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return None, ""


def metric(port, name, **labels):
    """The sum of the matching samples, or None if there are none."""
    values = [
        sample.value
        for family in text_string_to_metric_families(get(port, "/metrics")[1])
        for sample in family.samples
        if sample.name == f"jitney_{name}" and labels.items() <= sample.labels.items()
    ]
    return sum(values) if values else None
