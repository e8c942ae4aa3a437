"""Two real gloo processes."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import fsdp

from ams_adapters.robustbench import evaluate
from ams_addon import AMS, UserError
from ams_addon.attacks import PGD
from ams_addon.methods import TRADES, AMSPart, AWPPart
from ams_addon.methods.advcl import contrastive_loss
from ams_addon.training import Batch, Batches, MixedBatches, Pool, Trainer
from support import Net, digits, make_step, nudge, same_state, shifted

X, Y = digits(64)


def watched_gradient(share=None):
    """Of a hidden loss with AMS added: under DDP on a rank's share, or else on the whole batch."""
    torch.manual_seed(0)
    model = Net(batchnorm=False)
    wrapped = model if share is None else nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
    ams = AMS(wrapped, interval=1, watch=True)
    ams.end_epoch()
    nudge(model)
    x, y = X[share or slice(None)], Y[share or slice(None)]
    ams.add_to(wrapped(x).square().mean() + nn.functional.cross_entropy(wrapped(shifted(x, y)), y), x, y).backward()
    return model.conv.weight.grad


def observe(rank, world):
    """What one rank ends up with. With `world` 1 this is the reference."""
    share, seen = slice(rank, None, world), {}

    torch.manual_seed(0)
    model = Net(batchnorm=False)
    step, batch = make_step(model, TRADES(shifted), [AWPPart(0.05), AMSPart(interval=1)])
    for epoch in (2, 3, 4):
        step(Batch(batch.x[share], batch.y[share]))
        step.end_epoch()
        step.begin_epoch(epoch)
    seen["gradients"] = [parameter.grad for parameter in model.parameters()]

    loss = contrastive_loss([model(X[:8][share]), model(X[8:16][share])])
    seen["contrast"] = (loss.detach(), torch.autograd.grad(loss, model.linear.weight)[0])
    seen["evaluation"] = evaluate(model, (X, Y), eps=0.02, attacks=["pgd3"], batch_size=8).correct["pgd3"].tolist()
    seen["mixed"] = next(MixedBatches(Pool(X, Y), Pool(X, Y), 10, fraction=0.5).epoch(1)).y

    torch.manual_seed(rank)
    model, part = Net(), AMSPart(interval=1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches = Batches(Pool(X, Y), 16)
    trainer = Trainer(model, TRADES(PGD(steps=1)), [part, AWPPart()], optimizer=optimizer, batches=batches, epochs=3)
    seen["images"] = trainer.fit()[0]["train_images"]
    seen["trained"] = [model.state_dict(), *part.ams.state_dict()["teachers"].values()]

    if world > 1:
        wrapped = nn.parallel.DistributedDataParallel(Net())
        ams = AMS(wrapped, interval=1)
        wrapped(X[share]).sum().backward()
        ams.end_epoch()
        if rank == 0:
            ams.bank(X)  # a teacher that communicated would hang here
        seen["watched"] = watched_gradient(share)
        torch.manual_seed(0)
        sharded = Net()
        expected = copy.deepcopy(sharded).eval()(X).detach()
        if hasattr(fsdp, "fully_shard"):
            fsdp.fully_shard(sharded, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
            with pytest.raises(UserError, match="factory="):
                AMS(sharded, interval=1)
            bank = AMS(sharded, interval=1, factory=Net).bank
            bank.end_epoch()
            torch.testing.assert_close(bank(X)[0], expected)
        seen["ddp teacher"] = copy.deepcopy(ams.state_dict()["teachers"][1])
    return seen


if __name__ == "__main__":
    dist.init_process_group("gloo", f"file://{sys.argv[2]}/rendezvous", world_size=2, rank=int(sys.argv[1]))
    torch.save(observe(dist.get_rank(), 2), f"{sys.argv[2]}/{sys.argv[1]}.pt")
    dist.destroy_process_group()


@pytest.mark.filterwarnings("ignore:Robust accuracy")
def test_two_ranks_agree_with_each_other_and_with_one_process(tmp_path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"}
    workers = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=environment) for rank in (0, 1)]
    alone = observe(0, 1)
    assert [worker.wait(timeout=200) for worker in workers] == [0, 0]
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))

    torch.testing.assert_close(first["gradients"], alone["gradients"])
    torch.testing.assert_close(first["contrast"][0], alone["contrast"][0])
    torch.testing.assert_close((first["contrast"][1] + second["contrast"][1]) / 2, alone["contrast"][1])
    torch.testing.assert_close(first["watched"], watched_gradient())
    assert first["evaluation"] == second["evaluation"] == alone["evaluation"]
    assert len(first["mixed"]) == 5 and sorted([*first["mixed"], *second["mixed"]]) == sorted(alone["mixed"])
    assert first["images"] == 64 and len(first["trained"]) == 3
    assert all(map(same_state, first["trained"], second["trained"]))
    assert same_state(first["ddp teacher"], second["ddp teacher"])
