"""Interruptions, ranks and W&B, in real processes."""

import csv
import errno
import json
import os
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from helpers import STEPS, callback, finish, fit, fit_arguments, free_port, start, succeed

import fdm
from fdm.cli import TRY_AGAIN, main
from fdm.model.checkpoint import FORMAT, best_path, read, step_path, step_paths

COMMON = [
    "--trainer.log_every_n_steps=2",
    "--trainer.val_check_interval=4",
    "--preview.num=5",
    "--preview.steps=4",
]
SINGLE = [*COMMON, "--trainer.accumulate_grad_batches=2"]


def table(run):
    with (run / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def assert_same_run(run, reference):
    ours, theirs = (read(step_path(one, STEPS)) for one in (run, reference))
    exact = {"atol": 0, "rtol": 0}
    torch.testing.assert_close(ours["state_dict"], theirs["state_dict"], **exact)
    (ours,), (theirs,) = ours["optimizer_states"], theirs["optimizer_states"]
    torch.testing.assert_close(ours["state"], theirs["state"], **exact)
    assert ours["param_groups"] == theirs["param_groups"]
    for column in "step", "val/loss", "train/learning_rate":
        assert [row[column] for row in table(run)] == [row[column] for row in table(reference)]


@pytest.fixture(scope="module")
def whole(tmp_path_factory, fields_file):
    return fit(tmp_path_factory.mktemp("whole"), fields_file, *SINGLE, steps=STEPS)


def test_interrupted_equals_uninterrupted(whole, fields_file, tmp_path):
    run, options = tmp_path / "run", [*SINGLE, "--data.num_workers=1"]
    plan = [
        (signal.SIGTERM, 10, 6),
        (signal.SIGUSR1, 15, 8),
        (signal.SIGINT, 24, 13),
        (signal.SIGKILL, 43, 21),
    ]
    for number, batch, saved in plan:
        often = ["--saving.seconds=0"] * (number == signal.SIGKILL)
        status, log = finish(
            start(run, fields_file, *options, *often, callback("Kill", batch=batch, signal=number))
        )
        assert status == (-number if number == signal.SIGKILL else TRY_AGAIN), log
        assert "Traceback" not in log and step_paths(run)[0] == step_path(run, saved)
    step_path(run, 21).write_bytes(step_path(run, 21).read_bytes()[:-99])
    status, log = finish(start(run, fields_file, *options))
    assert status == 0 and "Resuming from step 20" in log
    assert_same_run(run, whole)
    assert [int(row["step"]) for row in table(run)] == list(range(2, STEPS + 1, 2))


def test_two_ranks(whole, fields_file, tmp_path):
    """One run in one go. Another is stopped under SLURM's variables and resumed by torchrun."""
    first, second, options = (
        tmp_path / "first",
        tmp_path / "second",
        [*COMMON, "--trainer.devices=2"],
    )
    status, log = finish(start(first, fields_file, *options, callback("Witness")))
    assert status == 0, log
    ranks = [torch.load(first / f"rank{rank}.pt") for rank in range(2)]
    torch.testing.assert_close(ranks[0]["weights"], ranks[1]["weights"], atol=0, rtol=0)
    assert ranks[0]["loss"] != ranks[1]["loss"] and not torch.equal(
        ranks[0]["fields"], ranks[1]["fields"]
    )
    for column in "val/loss", "sample/sliced_wasserstein":  # five samples, on one rank and on two
        assert float(table(first)[-1][column]) == pytest.approx(
            float(table(whole)[-1][column]), rel=1e-3
        )

    slurm = {
        "SLURM_NTASKS": "2",
        "SLURM_NTASKS_PER_NODE": "2",
        "SLURM_JOB_NAME": "fdm",
        "SLURM_JOB_ID": "1",
    }
    slurm |= {"SLURM_NODEID": "0", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    kill = callback("Kill", batch=10, signal=signal.SIGTERM)
    tasks = [
        start(second, fields_file, *options, kill, SLURM_PROCID=k, SLURM_LOCALID=k, **slurm)
        for k in "01"
    ]
    results = [finish(task) for task in tasks]
    assert [status for status, _ in results] == [TRY_AGAIN] * 2, results
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    status, log = finish(start(second, fields_file, *options, launcher=torchrun))
    assert status == 0 and log.count("Resuming from step 11") == 1, log
    assert_same_run(second, first)


def test_wandb_gets_config_curves_and_pictures_in_one_run(fields_file, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    def records(path):
        """W&B's log: a 7-byte header, then blocks of 32 KiB with chunks that join into records."""
        content, place, pending = path.read_bytes(), 7, b""
        while place + 7 <= len(content):
            if -place % 32768 in range(1, 7):
                place += -place % 32768
                continue
            size, kind = (
                int.from_bytes(content[place + 4 : place + 6], "little"),
                content[place + 6],
            )
            pending, place = pending + content[place + 7 : place + 7 + size], place + 7 + size
            if kind in (1, 4):
                yield Record.FromString(pending)
                pending = b""

    run, options = (
        tmp_path / "run",
        [*COMMON, "--config=configs/wandb.yaml", "--wandb.offline=true"],
    )
    assert (
        finish(start(run, fields_file, *options, callback("Kill", batch=9, signal=15)))[0]
        == TRY_AGAIN
    )
    assert finish(start(run, fields_file, *options))[0] == 0
    files = sorted(run.glob("wandb/offline-run-*/*.wandb"))
    found = [record for file in files for record in records(file)]
    assert (
        len(files) == 2
        and len({record.run.run_id for record in found if record.HasField("run")}) == 1
    )
    config = {
        item.key or item.nested_key[0]: item.value_json
        for record in found
        for item in record.config.update
    }
    assert json.loads(config["model"])["gamma"] == 1 and str(fields_file) in config["data"]
    rows = [
        {item.key or item.nested_key[0]: item.value_json for item in record.history.item}
        for record in found
    ]
    assert [int(row["trainer/global_step"]) for row in rows if "train/loss" in row] == list(
        range(2, STEPS + 1, 2)
    )
    logged = {name for row in rows for name in row}
    assert {
        "val/loss_by_noise_3",
        "train/examples_per_second",
        "sample/sliced_wasserstein",
        "samples",
        "spectra",
    } <= logged
    assert len(list(files[1].parent.glob("files/media/images/*.png"))) == 2


def snapshot(run):
    return {
        path: path.read_bytes()
        for path in run.rglob("*")
        if path.is_file() and path.name != ".lock"
    }


def test_finished_changed_and_extended_runs(fields_file, tmp_path, capsys, refused):
    before = snapshot(run := fit(tmp_path / "run", fields_file))
    assert not (run / "wandb").exists()
    fit(run, fields_file)
    assert "is finished" in capsys.readouterr().out
    assert "model.gamma was 1.0 and is now 0.5" in refused(
        *fit_arguments(run, fields_file, "--model.gamma=0.5", steps=9)
    )
    (tmp_path / "other.npy").write_bytes(fields_file.read_bytes()[:-4] + bytes(4))
    assert "data.checksum" in refused(*fit_arguments(run, tmp_path / "other.npy", steps=9))
    assert snapshot(run) == before
    fit(run, fields_file, steps=6)
    assert "Resuming from step 4" in capsys.readouterr().out and step_path(run, 6).exists()


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
def test_a_failed_save_is_an_error_and_costs_nothing(
    code, fields_file, tmp_path, monkeypatch, capsys
):
    before = snapshot(fit(tmp_path, fields_file) / "checkpoints")

    def fail(path, content):
        path.write_text("half a checkpoint")
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(Path, "write_bytes", fail)
    assert main(fit_arguments(tmp_path, fields_file, "--saving.seconds=0", steps=9)) == 1
    assert os.strerror(code) in capsys.readouterr().err
    assert snapshot(tmp_path / "checkpoints") == before


def test_a_loss_that_is_not_finite_keeps_the_last_good_state(fields_file, tmp_path, refused):
    assert "not finite" in refused(
        *fit_arguments(tmp_path, fields_file, "--saving.seconds=0", callback("Poison"), steps=9)
    )
    assert step_paths(tmp_path)[0] == step_path(tmp_path, 3)
    assert all(
        value.isfinite().all() for value in read(step_path(tmp_path, 3))["state_dict"].values()
    )


def test_your_own_network_needs_trust(fields_file, tmp_path, refused):
    fit(tmp_path, fields_file, "--model.network=helpers.Tiny")
    assert "--trust helpers" in refused("sample", tmp_path, "--out", tmp_path / "x.npy")
    succeed("sample", tmp_path, "--trust=helpers", "--out", tmp_path / "x.npy")
    model = fdm.load(tmp_path, trust=["helpers"])
    torch.testing.assert_close(model.sample(4, batch_size=1), model.sample(4), atol=1e-4, rtol=0)


@pytest.mark.parametrize("place", ["network", "data", "pickle"])
def test_a_foreign_class_is_refused_without_importing_it(
    place, run, tmp_path, monkeypatch, refused
):
    (tmp_path / "stranger.py").write_text("class Thing: pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    checkpoint = read(best_path(run))
    if place == "network":
        checkpoint["fdm"]["settings"]["network"] = "stranger.Thing"
    elif place == "data":
        checkpoint["fdm"]["data"]["class_path"] = "stranger.Thing"
    else:
        checkpoint["extra"] = __import__("stranger").Thing()
    torch.save(checkpoint, tmp_path / "other.ckpt")
    sys.modules.pop("stranger", None)
    assert ("not opened" if place == "pickle" else "--trust stranger") in refused(
        "evaluate", tmp_path / "other.ckpt"
    )
    assert "stranger" not in sys.modules


def test_a_run_samples_without_its_data_and_names_another_format(fields_file, tmp_path, refused):
    fit(tmp_path / "run", shutil.copy(fields_file, tmp_path / "gone.npy"))
    (tmp_path / "gone.npy").unlink()
    succeed("sample", tmp_path / "run", "--num=2", "--out", tmp_path / "x.png")
    assert "--data.path" in refused("evaluate", tmp_path / "run")
    succeed("evaluate", tmp_path / "run", f"--data.path={fields_file}", "--num=8")
    checkpoint = read(best_path(tmp_path / "run"))
    for number, remedy in (FORMAT + 1, "upgrade fdm"), (1, "train again"):
        checkpoint["fdm"]["format"] = number
        torch.save(checkpoint, tmp_path / "other.ckpt")
        assert remedy in refused("sample", tmp_path / "other.ckpt", "--out=x.npy")


def test_a_trained_model_without_step_checkpoints_is_not_overwritten(
    fields_file, tmp_path, refused
):
    fit(tmp_path, fields_file)
    for path in step_paths(tmp_path):
        path.unlink()
    assert "no step checkpoint" in refused(*fit_arguments(tmp_path, fields_file, steps=50))


def test_validation_stays_comparable_when_the_batch_size_changes(fields_file, tmp_path):
    frozen = ["--model.learning_rate=1e-12", "--trainer.val_check_interval=2"]
    fit(tmp_path, fields_file, *frozen, steps=2)
    fit(tmp_path, fields_file, *frozen, "--data.batch_size=3", steps=4)
    assert len({row["val/loss"] for row in table(tmp_path)}) == 1


def test_a_preview_that_diverges_does_not_stop_training(fields_file, tmp_path, monkeypatch):
    monkeypatch.setattr("fdm.sampling.sampler.integrate", lambda process, steering, z, *_: z / 0)
    with pytest.warns(UserWarning, match="no preview at step"):
        fit(tmp_path, fields_file, "--preview.num=2", "--preview.every=2")
    assert step_path(tmp_path, 4).exists()


def test_a_copied_runs_config_continues_the_copy(fields_file, tmp_path, monkeypatch):
    monkeypatch.chdir(fields_file.parent)
    before = snapshot(fit(tmp_path / "original", fields_file.name))
    shutil.copytree(tmp_path / "original", tmp_path / "copy")
    monkeypatch.chdir(tmp_path)
    succeed("fit", "--config", "copy/config.yaml", "--trainer.max_steps=6")
    assert step_path(tmp_path / "copy", 6).exists() and snapshot(tmp_path / "original") == before


@pytest.mark.parametrize("batch", [5, 17])  # the second ends an epoch
def test_a_run_in_epochs_resumes_bit_for_bit(batch, fields_file, tmp_path):
    options = [*COMMON, "--trainer.max_epochs=2", "--preview.num=0", "--model.network=helpers.Tiny"]
    fit(tmp_path / "whole", fields_file, *options, steps=STEPS)
    arguments = fit_arguments(tmp_path / "run", fields_file, *options, steps=STEPS)
    assert main([*arguments, callback("Kill", batch=batch, signal=signal.SIGTERM)]) == TRY_AGAIN
    succeed(*arguments)
    assert_same_run(tmp_path / "run", tmp_path / "whole")


@pytest.mark.parametrize("first", [4, 6])  # with a scheduled validation, and without
def test_an_extended_run_keeps_its_rhythm(first, fields_file, tmp_path):
    for steps in first, 12:
        fit(tmp_path, fields_file, *COMMON, "--preview.num=0", steps=steps)
    assert [int(row["step"]) for row in table(tmp_path)] == list(range(2, 13, 2))
    assert {int(row["step"]) for row in table(tmp_path) if row["val/loss"]} == {first, 4, 8, 12}
