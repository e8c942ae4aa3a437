"""Someone else's script that saves its model and its optimiser, and resumes from them."""

import pytest
import torch
from torch.nn import functional as F

from ams_addon import AMS
from support import Net, digits, same_state, shifted

X, Y = digits(16)


def script(path, epochs, *, with_line=True, momentum=0.9, load_first=False):
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=momentum)

    def resume():
        if not path.exists():
            return 0
        saved = torch.load(path, weights_only=True)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        return saved["epoch"]

    start = resume() if load_first else 0
    ams = AMS(model, interval=2)
    if with_line:
        ams.save_with(optimizer)
    for epoch in range(start or resume(), epochs):
        x_adv = shifted(X, Y)
        logits = model(x_adv)
        optimizer.zero_grad()
        (F.cross_entropy(logits, Y) + ams.loss(x_adv, logits, Y)).backward()
        optimizer.step()
        ams.end_epoch()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch + 1}, path)
    return model, ams


def test_one_more_line_brings_the_teachers_back(tmp_path):
    unbroken, _ = script(tmp_path / "unbroken.pt", 7)
    script(tmp_path / "broken.pt", 3)
    resumed, ams = script(tmp_path / "broken.pt", 7)
    assert list(ams.bank.teachers) == [2, 4, 6] and same_state(resumed.state_dict(), unbroken.state_dict())
    torch.optim.SGD(Net().parameters()).load_state_dict(torch.load(tmp_path / "broken.pt")["optimizer"])


@pytest.mark.parametrize(
    "options",
    [{"with_line": False, "momentum": 0}, {"with_line": False, "load_first": True}, {"load_first": True}, {}],
    ids=["weights loaded", "optimiser has state", "line too late", "saved without the line"],
)
def test_a_script_that_resumes_without_them_is_told(tmp_path, options):
    script(tmp_path / "state.pt", 3, **options | {"with_line": False})
    with pytest.warns(UserWarning, match="no teachers.*save_with") as caught:
        script(tmp_path / "state.pt", 6, **options)
    assert len(caught) == 1
