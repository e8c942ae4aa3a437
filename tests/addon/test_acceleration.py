import pytest
import torch
from torch import nn

from ams_addon.attacks import PGD
from ams_addon.methods import TRADES, AMSPart
from ams_addon.runtime import cpu
from ams_addon.training import Acceleration
from pretend import PretendGPU
from support import Net, digits, make_step

X, Y = digits(16)
TUNED = Acceleration(bf16=True, channels_last=True)


class Views(Net):
    def features(self, x):
        return nn.functional.avg_pool2d(self.conv(x), 2).view(len(x), -1)


class NeedsPrecision(Net):
    def forward(self, x):
        return super().forward(x + 1000) - super().forward(torch.full_like(x, 1000))

    def features(self, x):
        return 30 * nn.functional.avg_pool2d(self.conv(x), 2).flatten(1)


def closed_over():
    model = Net()
    model.features = lambda x, features=model.features: features(x)
    return model


@pytest.mark.parametrize(
    ("build", "kept", "line"),
    [
        (Net, TUNED, None),
        (Views, Acceleration(bf16=True), "without channels_last: RuntimeError"),
        (NeedsPrecision, Acceleration(channels_last=True), "without bf16: it moves the loss"),
        (closed_over, Acceleration(), "without acceleration"),
    ],
)
def test_the_start_up_check_drops_only_what_fails_and_disturbs_nothing(build, kept, line, caplog):
    model = build()
    random_state = torch.get_rng_state()
    assert TUNED.checked(model, X) == kept
    assert [line in message for message in caplog.messages] == ([True] if line else [])
    assert torch.equal(torch.get_rng_state(), random_state) and model.norm.num_batches_tracked == 0


def test_a_new_teacher_causes_no_new_compilation(monkeypatch):
    from ams_addon.runtime import engine

    graphs, compile_for_real = [], torch.compile

    def counting(graph, _):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda call, **options: compile_for_real(call, backend=counting, **options))
    engine._compiled_call.cache_clear()
    acceleration = Acceleration(bf16=True, channels_last=True, compile=True)
    step, batch = make_step(Net(), TRADES(PGD(steps=2)), [AMSPart(interval=1)], acceleration=acceleration)
    counts = []
    for epoch in range(2, 6):
        step(batch)
        counts.append(len(graphs))
        step.end_epoch()
        step.begin_epoch(epoch)
    engine._compiled_call.cache_clear()
    assert counts[1] == counts[-1] > 0  # the first teacher is compiled, and the others reuse that


def test_only_long_runs_pay_for_compilation():
    assert not Acceleration.for_hardware(torch.device("cpu"), steps=10**6).compile
    with PretendGPU():
        short, long = (Acceleration.for_hardware(torch.device("cuda"), steps) for steps in (500, 10**5))
        assert (short.graph, short.compile, long.graph, long.compile) == (True, False, True, True)


class Mixed(nn.Module):
    """With both of the layers that take a detour in bf16."""

    def __init__(self):
        super().__init__()
        self.stem, self.depthwise = nn.Conv2d(1, 8, 3), nn.Conv2d(8, 8, 3, stride=2, groups=8)

    def forward(self, x):
        tokens = self.depthwise(self.stem(x)).flatten(2)[:, None]
        return nn.functional.scaled_dot_product_attention(tokens, tokens, tokens).flatten(1)


def batch_dependent():
    model = Net()
    model.norm = nn.BatchNorm2d(6, track_running_stats=False)
    return model


@pytest.mark.parametrize(("build", "split"), [(Net, True), (Mixed, True), (batch_dependent, False)])
def test_the_cpus_chunks_and_detours_compute_the_same_function(build, split, monkeypatch):
    monkeypatch.setattr(cpu, "_LARGEST_CHUNK_BYTES", 3000)
    monkeypatch.setattr(cpu, "_FEWEST_IMAGES", 1)
    model, x, sizes = build().eval(), X.clone().requires_grad_(), []
    expected = model(x)
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    with TUNED.engine(model).for_attack() as frozen:
        logits = frozen(x)
    assert (max(sizes) < len(X)) == split
    torch.testing.assert_close(logits, expected, atol=0.03, rtol=0)
    torch.testing.assert_close(*(torch.autograd.grad(z[:, 0].sum(), x) for z in (logits, expected)), atol=0.01, rtol=0)
