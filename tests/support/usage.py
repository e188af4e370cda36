"""A queue's usage, as `jitney usage` reads it."""

from contextlib import closing
from datetime import date

from jitney.broker.admin.usage import Usage, UsageReader
from jitney.config import load_client


def usage_of(url, queue="q"):
    """Each tenant's totals over all days. None stands for those that were summed together."""
    totals = {}
    with closing(UsageReader(load_client(url), queue)) as reader:
        for _, day in reader.days(since=date.min):
            for name, used in day.items():
                tenant = name if name is None else name.decode()
                totals[tenant] = used.plus(totals.get(tenant, Usage()))
    return totals
