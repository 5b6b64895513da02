"""Making a back end's library seem absent, or another."""

import sys

from comfy_sear.dispatch.backends import kitchen, record, triton


def import_gives(monkeypatch, name, module):
    """None stands for an absent package."""
    for user in (kitchen, triton):
        monkeypatch.setattr(user, "load", record.load.__wrapped__)
    monkeypatch.setitem(sys.modules, name, module)
