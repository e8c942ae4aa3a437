"""When to look at a batch's values. On a GPU each look makes the host wait."""

from collections import Counter

from torch import Tensor

from ams_addon.contract.errors import UserError
from ams_addon.contract.labels import are_strays

_STEPS_CHECKED = 3


def may_look(tensor: Tensor, step: int) -> bool:
    """Whether to check its values in this step, counted from 1: always on a CPU, and elsewhere in the first few."""
    return tensor.is_cpu or step <= _STEPS_CHECKED


class ValueChecks:
    """On a CPU every step is checked. Elsewhere the first few are, without teachers and again with them.

    The other steps' labels are tested on the device, and the answer is read once an epoch.
    """

    def __init__(self, ignore_index: int) -> None:
        self._ignore_index = ignore_index
        self._steps: Counter[bool] = Counter()
        self._strayed: Tensor | None = None

    def are_due(self, student: Tensor, teachers: Tensor, labels: Tensor) -> bool:
        """Whether to check this step now. The arguments are those of `rlc_kd_loss`."""
        is_taught = len(teachers) > 0
        self._steps[is_taught] += 1
        if may_look(student, self._steps[is_taught]):
            return True
        classes = max(student.shape[1:].numel(), 2)
        strayed = are_strays(labels.to(student.device, non_blocking=student.is_cuda), classes, self._ignore_index).any()
        self._strayed = strayed if self._strayed is None else strayed | self._strayed.to(strayed.device)
        return False

    def raise_if_labels_strayed(self) -> None:
        """Read the answer for the steps since the last call."""
        strayed = self._strayed
        self._strayed = None
        if strayed is not None and strayed:
            raise UserError(
                "Some labels of this epoch were neither classes of the model nor rows that sum to 1. "
                "To skip such samples, set ignore_index."
            )
