"""From SEG-Y to SEG-Y, with a resume and with several ranks."""

import numpy as np
import pytest
import segyio
from helpers import fit, succeed, write_segy
from scipy.ndimage import gaussian_filter

from fdm.cli import main
from fdm.io import spool
from fdm.model.wide import Wide

SAMPLES, TRACES, DEAD = 30, 90, slice(3, None, 7)


def write_line(path, format=1, endian="big", lines=1):
    white = np.random.default_rng(0).standard_normal((lines * TRACES, SAMPLES))
    traces, spec = 4000 * gaussian_filter(white, (3, 1)), segyio.spec()
    spec.format, spec.endian, spec.tracecount, spec.ext_headers = format, endian, len(traces), 1
    spec.samples = 100 + 2.0 * np.arange(SAMPLES)
    dead = np.isin(np.arange(len(traces)), np.arange(len(traces))[DEAD])
    with segyio.create(path, spec) as file:
        file.text[0] = b"C 1 A SURVEY".ljust(3200)
        for k, trace in enumerate(traces):
            file.trace[k] = (trace * ~dead[k]).astype(file.dtype)
            place = {189: 5 + k // TRACES, 193: 20 + k % TRACES}
            file.header[k] = {29: 1 + int(dead[k]), 109: 100, 233: 7 * k} | place
    return traces


def read(path, endian="big"):
    with segyio.open(path, ignore_geometry=True, endian=endian) as file:
        headers = [dict(one) for one in file.header]
        return file.trace.raw[:], headers, dict(file.bin), bytes(file.text[0])


@pytest.fixture(scope="module")
def patches(tmp_path_factory):
    folder = tmp_path_factory.mktemp("survey")
    write_line(folder / "line.sgy")
    return fit(folder / "run", folder / "line.sgy", "--data.patch=[10,12]", steps=1)


@pytest.mark.parametrize("format, endian, lines", [(1, "big", 1), (3, "little", 2)])
def test_a_filled_line_keeps_its_headers(patches, tmp_path, format, endian, lines):
    truth = write_line(line := tmp_path / "line.sgy", format, endian, lines)
    options = "--observed", line, "--noise=10", "--num=4", "--steps=12"
    succeed("sample", patches, *options, "--summary", "mean", "std", "--out", tmp_path / "x.sgy")
    (mean, *ours), (_, headers, binary, text) = (
        read(tmp_path / "x-mean.sgy", endian),
        read(line, endian),
    )
    assert ours == [
        [one | {29: 1} for one in headers],
        binary | {3225: 1 if format == 1 else 5},
        text,
    ]
    assert np.std(mean[DEAD] - truth[DEAD]) < 0.2 * truth.std()
    deviation = read(tmp_path / "x-std.sgy", endian)[0]
    assert deviation[DEAD].mean() > 1.2 * deviation[::7].mean()


def test_samples_are_written_with_new_headers_and_never_over_an_input(patches, tmp_path, refused):
    for name in "x.sgy", "x.npy":
        succeed("sample", patches, "--extent", 14, 25, "--num=1", "--out", tmp_path / name)
    assert np.array_equal(read(tmp_path / "x.sgy")[0].T, np.load(tmp_path / "x.npy")[0])
    assert read(tmp_path / "x.sgy")[2][3217] == 2000
    write_line(line := tmp_path / "y-1.sgy")
    options = "--observed", line, "--noise=10", "--num=2", "--out", tmp_path / "y.sgy"
    assert "replace the input" in refused("sample", patches, *options)


def test_a_cube_is_filled_alike_in_either_sorting(tmp_path):
    cube = gaussian_filter(np.random.default_rng(0).standard_normal((14, 40, 12)), (3, 0.3, 1))
    numbers, found = np.indices(cube.shape[:2]) + 1, []
    cube[5, 7] = 0
    for name, order in ("inline", (0, 1)), ("crossline", (1, 0)):
        places = {
            189: numbers[0].transpose(order).ravel(),
            193: numbers[1].transpose(order).ravel(),
        }
        path = write_segy(
            tmp_path / f"{name}.sgy", cube.transpose(*order, 2).reshape(-1, 12), places
        )
        run = fit(tmp_path / "run", tmp_path / "inline.sgy", "--data.patch=[6,6,6]", steps=1)
        options = "--noise=0.001", "--num=1", "--steps=4", "--out", tmp_path / "x.sgy"
        succeed("sample", run, "--observed", path, *options)
        found.append(read(tmp_path / "x.sgy")[0].reshape(*np.take(cube.shape, order), 12))
    assert np.array_equal(found[0], found[1].swapaxes(0, 1))


def test_traces_that_start_at_different_times_are_refused(patches, tmp_path, refused):
    write_line(line := tmp_path / "line.sgy")
    with segyio.open(line, "r+", ignore_geometry=True) as file:
        file.header[8] = {109: 120}
    options = "--observed", line, "--noise=10", "--out", tmp_path / "x.sgy"
    assert "different times, such as [100, 120]" in refused("sample", patches, *options)


def test_a_job_resumes_and_ranks_share_it(patches, tmp_path, monkeypatch):
    write_line(line := tmp_path / "line.sgy")
    drawn, draw, limit = [], Wide.draw, [99]

    def counted(self, keys):
        if len(drawn) == limit[0]:
            raise KeyboardInterrupt
        drawn.append(keys[0][2])
        return draw(self, keys)

    def sample(name, *more, stop=99):
        drawn.clear()
        limit[0], options = stop, ["--noise=10", "--num=4", "--steps=3", "--batch_size=1", *more]
        return main(
            ["sample", str(patches), f"--observed={line}", f"--out={tmp_path / name}", *options]
        )

    monkeypatch.setattr(Wide, "draw", counted)
    monkeypatch.setattr(spool, "LONG", 0)
    sample("whole.npy")
    for change, again in ([], [2, 3]), (["--seed=1"], [0, 1, 2, 3]):
        assert sample("resumed.npy", *change, stop=2) == 75
        assert sample("resumed.npy") == 0 and drawn == again
    monkeypatch.setenv("WORLD_SIZE", "3")
    for rank, share in (1, [1]), (0, [0, 3, 2]), (2, []):  # rank 2 starts after the end
        with monkeypatch.context() as patch:
            patch.setenv("RANK", str(rank))
            if rank == 1:
                patch.setattr(spool.Spool, "leads", False)
            assert sample("shared.npy") == 0 and drawn == share
    monkeypatch.setenv("RANK", "1")  # a task with a job of its own
    assert sample("alone.npy") == 0 and drawn == [1, 0, 2, 3]
    for name in "resumed.npy", "shared.npy", "alone.npy":
        assert np.array_equal(np.load(tmp_path / name), np.load(tmp_path / "whole.npy"))
    assert not [*tmp_path.glob(".*")]
