"""Learning without forgetting (Li and Hoiem, 2017)."""

from ams_addon.methods import AMSPart


class LearningWithoutForgetting(AMSPart, key="lwf"):
    """Distils from the latest stage's snapshot, which makes it AMS with only its newest teacher."""

    def __init__(self, weight: float = 0.5, stages: int = 10, temperature: float = 1.0) -> None:
        super().__init__(weight, stages=stages, temperature=temperature, max_teachers=1, reweight=False)
