import pytest
from lightning.pytorch.callbacks import ModelCheckpoint

from ams_adapters.lightning import AMSCallback
from hosts import Module, lightning_fit
from support import same_state

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("saved_at_epoch_end", [True, False])
def test_the_bank_travels_in_lightnings_checkpoints(tmp_path, saved_at_epoch_end):
    first, resumed = AMSCallback(interval=2), AMSCallback(interval=2)
    saver = ModelCheckpoint(tmp_path, save_on_train_epoch_end=saved_at_epoch_end)
    lightning_fit(Module(), 4, [first, saver])
    lightning_fit(Module(), 7, [resumed], ckpt_path=saver.best_model_path, weights_only=True)
    assert (resumed.ams.bank.epoch, list(resumed.ams.bank.teachers)) == (7, [2, 4, 6])
    assert all(
        same_state(first.ams.bank.teachers[k].state_dict(), resumed.ams.bank.teachers[k].state_dict()) for k in (2, 4)
    )


def test_the_interval_defaults_to_a_tenth_and_the_student_can_be_a_submodule():
    module = Module()
    lightning_fit(module, 20, [AMSCallback(student=lambda each: each.net)])
    assert module.ams.bank.interval == 2 and same_state(
        module.ams.bank.teachers[20].state_dict(), module.net.state_dict()
    )
