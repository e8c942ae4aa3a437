import pickle

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner

from ams_adapters.lightning import AMSCallback
from hosts import Module, X, Y, lightning_fit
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


@pytest.mark.parametrize("steps", [7, 8])
def test_a_restart_within_or_at_the_end_of_an_epoch_misses_no_teacher(tmp_path, steps):
    saver = ModelCheckpoint(tmp_path, every_n_train_steps=steps)
    lightning_fit(Module(), 4, [AMSCallback(interval=2), saver])
    resumed = AMSCallback(interval=2)
    lightning_fit(Module(), 6, [resumed], ckpt_path=saver.best_model_path)
    assert (resumed.ams.bank.epoch, list(resumed.ams.bank.teachers)) == (6, [2, 4, 6])


class Tuned(Module):
    lr, batch_size = 0.05, 4

    def training_step(self, batch, index):
        return super().training_step(batch, index) + 0 * self.ams.loss(batch[0], self(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("loss", self.training_step(batch, index))

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(X, Y), self.batch_size)

    val_dataloader = train_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr)


@pytest.mark.parametrize(
    "tune",
    [
        lambda tuner, m: tuner.lr_find(m, num_training=30, update_attr=False),
        lambda tuner, m: tuner.scale_batch_size(m, max_trials=2),
    ],
)
def test_tuners_and_the_sanity_check_work_and_leave_no_teacher(tmp_path, tune):
    module, callback = Tuned(), pickle.loads(pickle.dumps(AMSCallback(interval=2)))  # as ddp_spawn does
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False, "accelerator": "cpu"}
    trainer = lightning.Trainer(max_epochs=4, callbacks=[callback], default_root_dir=tmp_path, **quiet)
    tune(Tuner(trainer), module)
    trainer.fit(module)
    assert (module.ams.bank.epoch, list(module.ams.bank.teachers)) == (4, [2, 4])
