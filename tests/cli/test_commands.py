import gzip
import hashlib
import http.server
import json
import struct
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import pytest
from helpers import fit_arguments, smooth_fields, succeed

import fdm
from fdm.cli.fit import parse
from fdm.data import mnist
from fdm.data.mixture import Mixture

CONFIGS = Path(__file__).parents[2] / "configs"


def idx(digits):
    return struct.pack(">4i", 2051, *digits.shape) + digits.tobytes()


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder, digits = tmp_path_factory.mktemp("sources"), mnist.read_idx(mnist.EXCERPT)
    (folder / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(digits[:200])))
    (folder / "t10k-images-idx3-ubyte").write_bytes(idx(digits[200:220]))
    np.save(folder / "fields.npy", fields := smooth_fields(40, (16, 20)))
    with h5py.File(folder / "pairs.h5", "w") as file:
        file["dm"], file["rtm"] = (
            fields[:, None],
            fields[:, None] + smooth_fields(40, (16, 20), 1)[:, None],
        )
    return folder


@pytest.mark.parametrize(
    "name", sorted(str(path.relative_to(CONFIGS)) for path in CONFIGS.rglob("*.yaml"))
)
def test_every_shipped_config_trains_previews_and_samples(name, sources, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the configs must be found from outside the checkout
    options = [f"--config=configs/{name}", "--data.batch_size=2"]
    if name in ("fields.yaml", "wandb.yaml"):
        options = [
            "--config=configs/fields.yaml",
            *options,
            f"--data.path={sources / 'fields.npy'}",
            "--wandb.project=null",
        ]
    elif "seismic" in name:
        options += [f"--data.path={sources / 'pairs.h5'}"]
    elif "mixture" in name:
        options += ["--data.size=500"]
    elif "mnist" in name:
        options += [f"--data.root={sources}"]
    if name.startswith("paper/mnist"):
        options += ["--model.network_args={widths: [8, 8], modes: 4, blocks: 1}"]
    succeed(
        "fit",
        *options,
        "--trainer.max_steps=2",
        "--trainer.default_root_dir=run",
        "--preview.num=2",
        "--preview.steps=3",
    )
    assert (tmp_path / "run/previews/samples-00000002.png").read_bytes()[1:4] == b"PNG"
    given = [f"--condition={sources / 'pairs.h5'}"] * ("seismic" in name)
    succeed("sample", "run", "--num=1", "--steps=3", "--langevin=1", "--out=x.npy", *given)
    assert np.load("x.npy").std() > 0


def test_the_mixtures_scores_pass_exact_samples_and_fail_an_untrained_network(tmp_path):
    data = Mixture()
    exact = data.scores(data.draw(5000, 9))
    assert abs(exact["weight"] - 0.1) < 0.015 and exact["stray"] == 0
    assert 0.9 < exact["spread_lowest"] < exact["spread_highest"] < 1.1
    succeed(
        "fit",
        "--config=configs/mixture.yaml",
        "--data.size=1000",
        "--trainer.max_steps=1",
        "--preview.num=0",
        f"--trainer.default_root_dir={tmp_path}",
    )
    succeed("evaluate", tmp_path, "--num=300")
    scores = json.loads((tmp_path / "evaluation/metrics.json").read_text())["data_scores"]
    assert scores["stray"] > 0.01 or scores["spread_highest"] > 1.5


def test_network_arguments_have_one_type_however_they_are_written():
    values = {"width": 64, "rate": 0.5, "whole": 2.0, "film": False, "sizes": [8, 8], "act": "gelu"}
    dotted = [f"--model.network_args.{key}={str(value).lower()}" for key, value in values.items()]
    for options in dotted, [f"--model.network_args={json.dumps(values)}"]:
        found = parse(["--config=configs/demo.yaml", *options])["network_args"]
        assert repr(sorted(found.items())) == repr(sorted(values.items()))


def test_help_does_not_import_torch():
    code = (
        "import sys, fdm.cli\ntry: fdm.cli.main(['--help'])\nfinally: print('torch' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "evaluate" in output and output.endswith("False\n")


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ("--model.gama=1", "gama"),
        ("--model.gamma=1.5", "[0, 1]"),
        ("--model.band=[99,99]", "--model.band"),
        ("--model.network_args={wdth: 3}", "wdth"),
        ("--trainer.max_steps=0", "max_steps"),
        ("--trainer.precision=64-true", "--trainer.precision cannot be"),
        ("--data.path=nowhere.npy", "no file"),
        ("--config=nowhere.yaml", "nowhere"),
    ],
)
def test_bad_training_options(option, message, fields_file, tmp_path, refused):
    assert message in refused(*fit_arguments(tmp_path, fields_file, option))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--grid", 0, 4], "impossible"),
        (["--grid", 32], "impossible"),
        (["--grid", 10**6, 10**6], "memory"),
        (["--num", 0], "at least 1"),
        (["--num", 10**12], "GB free"),
        (["--condition", "x.npy"], "not trained on pairs"),
        (["--noise", 1], "--observed"),
        (["--nmu", 1], "nmu"),
    ],
)
def test_bad_sampling_options(options, message, run, tmp_path, refused):
    assert message in refused("sample", run, "--out", tmp_path / "x.npy", *options)
    assert not list(tmp_path.iterdir())


def test_a_missing_run(tmp_path, refused):
    assert "no run" in refused("sample", tmp_path / "none", "--out=x.npy")
    assert "no checkpoint" in refused("evaluate", tmp_path)


def test_signed_distances_have_the_published_statistics():
    fields = np.stack([*map(mnist.signed_distance, mnist.read_idx(mnist.EXCERPT)[:500])])
    found = [fields.mean(), fields.std(), fields.min(), fields.max()]
    np.testing.assert_allclose(found, [0.153, 0.128, -0.2, 0.676], atol=1e-3)


def test_mnist_is_downloaded_and_checked(sources, tmp_path, monkeypatch):
    name, handler = (
        "train-images-idx3-ubyte",
        partial(http.server.SimpleHTTPRequestHandler, directory=sources),
    )
    content = gzip.decompress((sources / f"{name}.gz").read_bytes())
    monkeypatch.setattr(mnist, "user_cache_path", lambda *_, **__: tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        data = mnist.MnistSdf(mirror=f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(fdm.FdmError, match=r"wrong checksum.*internet.*`root`.*demo"):
            data.find(name)
        monkeypatch.setitem(mnist.MD5, name, hashlib.md5(content).hexdigest())
        assert data.find(name).read_bytes() == content
        server.shutdown()
