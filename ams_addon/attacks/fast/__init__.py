"""The attack called "fast": a short gradient search, and an audit of the images that it leaves standing."""

from ams_addon.attacks.fast.audit import Audit, audit_survivors
from ams_addon.attacks.fast.search import search_by_gradient
from ams_addon.attacks.fast.standings import Standings

__all__ = ["Audit", "Standings", "audit_survivors", "search_by_gradient"]
