"""The threat model, and the one PGD that training, evaluation and the adapters share."""

from ams_addon.attacks.pgd import NFGSM, PGD, ascend
from ams_addon.attacks.threat import ThreatModel

__all__ = ["NFGSM", "PGD", "ThreatModel", "ascend"]
