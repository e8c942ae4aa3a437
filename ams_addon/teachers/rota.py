"""Which teachers teach in a step: all of them, or a few at a time, in turn."""

from collections.abc import Callable, Sequence

from ams_addon.teachers.teacher import Teacher


class Rota:
    """Takes `count` teachers a step, or all if that is None.

    The turn depends only on the epoch and the steps within it, so a resumed run needs no state and no random numbers.
    """

    def __init__(self, count: int | None) -> None:
        self._count = count
        self._epoch = 0
        self._turn = 0
        self._seats: list[Teacher] = []

    def on_duty(self, teachers: Sequence[Teacher], epoch: int) -> Sequence[Teacher]:
        """The teachers of this step: those that were seated, or else the next in turn."""
        return self._seats or self._next(teachers, epoch)

    def seat(self, teachers: Sequence[Teacher], epoch: int, make_seat: Callable[[], Teacher]) -> None:
        """Copy the next teachers into seats, which teach in their place. A CUDA graph then sees only the seats."""
        if self._count is None:
            return
        chosen = self._next(teachers, epoch)
        del self._seats[len(chosen) :]
        while len(self._seats) < len(chosen):
            self._seats.append(make_seat())
        for seat, teacher in zip(self._seats, chosen, strict=True):
            seat.take_weights_of(teacher)

    def _next(self, teachers: Sequence[Teacher], epoch: int) -> Sequence[Teacher]:
        if self._count is None or self._count >= len(teachers):
            return teachers
        if epoch != self._epoch:  # each epoch starts one turn later, so that short ones favour nobody
            self._epoch = epoch
            self._turn = epoch
        first = self._turn * self._count
        self._turn += 1
        return [teachers[(first + offset) % len(teachers)] for offset in range(self._count)]
