"""A sweep's cells in subprocesses, and on a real Slurm cluster of one node."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest

from ams_bench.clusters import submit
from ams_bench.runs.folder import Run
from pretend import PretendGPU
from terminal import SMALL

SLURM_CONF = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=4 RealMemory=64000
PartitionName=usual Nodes=ALL Default=YES PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""


def test_each_local_cell_has_a_gpu_to_itself(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,GPU-5a")
    script = f'cd {tmp_path}; mkdir "$CUDA_VISIBLE_DEVICES" && sleep 1 && rmdir -v "$CUDA_VISIBLE_DEVICES"'
    cell = partial(subprocess.check_output, script, shell=True, text=True)  # it fails if its GPU is taken
    with PretendGPU():
        outcomes = submit([cell] * 3, tmp_path / "jobs", "local", {})
    assert {outcome.split()[-1].strip("'‘’") for outcome in outcomes} == {"3", "GPU-5a"}


def wait_until(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def output_of(line):
    return subprocess.run(line.split(), capture_output=True, text=True).stdout.strip()


@pytest.fixture
def slurm(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("slurm")
    with socket.create_server(("127.0.0.1", 0)) as first, socket.create_server(("127.0.0.1", 0)) as second:
        ports = [each.getsockname()[1] for each in (first, second)]
    host = socket.gethostname().partition(".")[0]
    (folder / "slurm.conf").write_text(SLURM_CONF.format(host=host, ports=ports, folder=folder))
    (folder / "munge.key").write_bytes(os.urandom(128))
    (folder / "munge.key").chmod(0o600)
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    munged = "munged --foreground --force --key-file=munge.key --pid-file=munge.pid --seed-file=munge.seed"
    with ExitStack() as stack:
        for line in (f"{munged} --socket={folder}/munge.socket", "slurmctld -D", "slurmd -D"):
            daemon = stack.enter_context(subprocess.Popen(line.split(), cwd=folder))
            stack.callback(daemon.terminate)
            wait_until((folder / "munge.socket").exists, 20)
        stack.callback(output_of, "scancel --me")
        wait_until(lambda: output_of("sinfo --noheader --format=%t") == "idle", 60)
        yield


@pytest.mark.full
@pytest.mark.skipif(not shutil.which("slurmctld") or os.geteuid(), reason="needs Slurm, and root")
@pytest.mark.usefixtures("slurm")
def test_a_cell_on_slurm_resumes_after_pre_emption_and_after_its_time_limit(digits_file, tmp_path):
    line = f"sweep images-pgd-ams --data {digits_file} {SMALL} --set epochs=60 --grid seed=0 --attacks pgd2"
    command = [sys.executable, "-m", "ams_bench", *line.split()]
    log = tmp_path / "on-slurm" / "seed=0" / "metrics.jsonl"

    def epochs():
        return len(log.read_text().splitlines()) if log.exists() else 0

    def jobs_output():
        return "".join(path.read_text() for path in Path(tmp_path, "on-slurm", "jobs").glob("*_log.*"))

    on_slurm = ["--out", "on-slurm", "--cluster", "slurm", "--resource", "gpus_per_node=0"]
    sweep = subprocess.Popen([*command, *on_slurm], cwd=tmp_path)
    try:
        wait_until(lambda: epochs() > 2)
        subprocess.run(["srun", "--partition=urgent", "--cpus-per-task=4", "true"], check=True, timeout=120)
        stopped_at = epochs()
        wait_until(lambda: epochs() > stopped_at + 2)
        subprocess.run(["scancel", "--me", "--signal=USR2"], check=True)  # as Slurm does before the time limit
        assert sweep.wait(timeout=400) == 0
    finally:
        sweep.kill()
    assert jobs_output().count("resuming after epoch") == 2 and "PREEMPTION" in jobs_output()
    subprocess.run([*command, "--out", "here"], cwd=tmp_path, check=True)
    resumed, unbroken = (Run.open(tmp_path / name / "seed=0").weights_path("final") for name in ("on-slurm", "here"))
    assert resumed.read_bytes() == unbroken.read_bytes()
