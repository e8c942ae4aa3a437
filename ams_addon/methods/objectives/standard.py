"""Training with no attack: the undefended baseline."""

from ams_addon.attacks import PGD, ThreatModel
from ams_addon.methods.objectives.pgd import PGDAT
from ams_addon.training import Traits


class Standard(PGDAT, key="standard"):
    """Cross-entropy on clean inputs. It is validated under `threat`, and its best epoch is the most accurate one."""

    traits = Traits(attacks=0, passes=3)

    def __init__(self, threat: ThreatModel | None = None) -> None:
        super().__init__(PGD(threat or ThreatModel(), steps=0, start="clean"))
