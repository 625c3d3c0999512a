"""Devices, sweeps, and how a job of several processes ends."""

import json
import os
import time
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from helpers import callback, finish, fit, fit_arguments, start

import fdm
from fdm.cli import TRY_AGAIN
from fdm.model.checkpoint import step_paths

WANDB = ["--wandb.project=fdm", "--wandb.offline=true", "--trainer.log_every_n_steps=1"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")
def test_a_gpu_that_torch_cannot_use_stops_the_run(
    fields_file, tmp_path, monkeypatch, refused, capsys
):
    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'Tesla V100, 470.57'\n")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    line = refused(*fit_arguments(tmp_path / "run", fields_file, "--trainer.accelerator=auto"))
    assert "Tesla V100, driver 470.57" in line and "--trainer.accelerator cpu" in line
    fit(tmp_path / "run", fields_file)
    assert "Device: CPU" in capsys.readouterr().out


def test_each_trial_of_the_shipped_sweep_gets_its_own_run(fields_file, tmp_path):
    sweep = yaml.safe_load((Path(__file__).parents[2] / "configs/sweep.yml").read_text())
    assert sweep["command"][1:3] == ["fdm", "fit"] and sweep["command"][-1] == "${args}"
    trials = {}
    for trial, end in ("first", 0), ("second", -1):
        values = {name: one["values"][end] for name, one in sweep["parameters"].items()}
        options = [f"--{name}={json.dumps(value)}" for name, value in values.items()]
        agent = {"WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": trial, "WANDB_PROJECT": "fdm"}
        status, log = finish(start(tmp_path / "run", fields_file, *options, **agent))
        assert status == 0 and "Resuming" not in log, log
        assert [*(tmp_path / "run" / trial).glob(f"wandb/offline-run-*-{trial}")]
        trials[trial] = fdm.load(tmp_path / "run" / trial).settings.gamma
    assert trials["first"] != trials["second"]


def test_a_signal_to_the_whole_job_saves_and_exits_with_75(fields_file, tmp_path):
    """W&B's process dies at once, and rank 0 lingers past the launcher's look at its children."""
    options = [*WANDB, "--trainer.devices=2", callback("KillJob", step=5)]
    status, log = finish(start(tmp_path / "run", fields_file, *options))
    assert status == TRY_AGAIN and "Traceback" not in log, log
    assert fdm.load(step_paths(tmp_path / "run")[0]).step == 6


@pytest.mark.parametrize("rank", [0, 1])
def test_a_failure_on_one_rank_ends_all(rank, fields_file, tmp_path):
    """The other rank hangs, as it would in NCCL."""
    job = start(tmp_path / "run", fields_file, "--trainer.devices=2", callback("Fail", rank=rank))
    assert job.wait(100) not in (0, TRY_AGAIN)
    time.sleep(0.5)
    left = [
        one
        for one in psutil.process_iter(["cmdline"])
        if str(tmp_path) in " ".join(one.info["cmdline"] or [])
    ]
    assert "this rank broke" in finish(job)[1] and not left
