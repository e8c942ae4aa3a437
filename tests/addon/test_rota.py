"""Teachers that take turns."""

import numpy as np
import pytest
import torch

from ams_addon import AMS, UserError
from ams_addon.methods import AMSPart
from support import Net, ams_oracle, digits, nudge, same_state
from trainers import trainer_for

X, Y = digits(12)


def ams_with(teachers, model=None, **options):
    model = model or Net().eval()
    ams = AMS(model, weight=1, interval=1, **options)
    for _ in range(teachers):
        ams.end_epoch()
        nudge(model)
    return ams, model, torch.stack([teacher(X) for teacher in ams.bank.teachers.values()])


@pytest.mark.parametrize(("count", "reweight"), [(1, True), (1, False), (2, False), (3, False)])
@pytest.mark.parametrize("offload", [False, True])
def test_a_round_of_turns_gives_the_sum_with_equal_weights(count, reweight, offload):
    ams, model, every_teacher = ams_with(5, teachers_per_step=count, reweight=reweight, offload=offload)
    random_state = torch.get_rng_state()
    losses = [ams.loss(X, model(X), Y).item() for _ in range(5)]
    assert np.mean(losses) == pytest.approx(ams_oracle(model(X), every_teacher, Y, reweight=False)[0], rel=1e-5)
    assert len(ams.teacher_logits) == count and torch.equal(torch.get_rng_state(), random_state)


def test_with_room_for_all_it_is_the_papers_sum():
    ams, model, every_teacher = ams_with(3, teachers_per_step=3)
    assert ams.loss(X, model(X), Y).item() == pytest.approx(ams_oracle(model(X), every_teacher, Y)[0], rel=1e-5)
    with pytest.raises(UserError, match="teachers_per_step"):
        AMS(model, interval=1, teachers_per_step=0)


def test_epochs_of_one_step_reach_every_teacher():
    ams, _, every_teacher = ams_with(4, teachers_per_step=1)
    ams.load_state_dict(ams.state_dict() | {"interval": 100})
    heard = set()
    for _ in range(4):
        heard.add(int((every_teacher - ams.bank(X)).abs().sum((1, 2)).argmin()))
        ams.end_epoch()
    assert heard == {0, 1, 2, 3}


class Caching(Net):
    """Like LeViT, it keeps in eval mode what it derives from its weights."""

    cache = None

    def train(self, mode=True):
        self.cache = None if mode else self.cache
        return super().train(mode)

    def forward(self, x):
        if self.cache is None:
            self.cache = 2 * self.linear.bias.detach()
        return super().forward(x) + self.cache


def test_a_seat_answers_as_the_teacher_whose_turn_it_is():
    ams, _, every_teacher = ams_with(3, Caching().eval(), teachers_per_step=1)
    for turn in range(3, 9):
        ams.bank.seat_next_teachers()
        torch.testing.assert_close(ams.bank(X)[0], every_teacher[turn % 3])


def test_a_run_resumes_to_the_same_bits(tmp_path):
    def trainer(**options):
        return trainer_for([AMSPart(interval=1, teachers_per_step=1)], epochs=6, **options)

    def stop(line):
        if line["epoch"] == 4:
            raise KeyboardInterrupt

    whole = trainer()
    assert whole.fit()[-1]["ams"] > 0
    with pytest.raises(KeyboardInterrupt):
        trainer(folder=tmp_path).fit(on_epoch=stop)
    resumed = trainer(folder=tmp_path)
    resumed.fit()
    assert same_state(resumed.step.model.state_dict(), whole.step.model.state_dict())
