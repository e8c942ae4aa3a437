"""Learning without forgetting (Li and Hoiem, 2017)."""

from ams_addon.contract.options import Count, NonNegative, Positive
from ams_addon.methods import AMSPart
from ams_addon.training import Traits


class LearningWithoutForgetting(AMSPart, key="lwf"):
    """Distils from the latest stage's snapshot, which makes it AMS with only its newest teacher."""

    traits = Traits(needs_labels=False, passes=1, staged=True)

    def __init__(self, weight: NonNegative = 0.5, stages: Count = 10, temperature: Positive = 1.0) -> None:
        super().__init__(weight, stages=stages, temperature=temperature, max_teachers=1, reweight=False)
