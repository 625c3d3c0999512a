"""Turn migrated sections into (reflectivity, migrated image) pairs in the published layout."""

import functools
import hashlib
import json
import math
from dataclasses import asdict, replace
from pathlib import Path

import h5py
import numpy as np
import torch

from fdm.data.patches import Patches, fitting, split_patches
from fdm.data.sections import open_sections
from fdm.errors import require
from fdm.io.array import reading
from fdm.io.readers import Input, Reading
from fdm.io.simulations import allocate, fill
from fdm.seismic.born import Born, Survey
from fdm.seismic.variety import varied

TEST = 2  # the dataset `split` holds 0 for training, 1 for validation and 2 for testing
PATCH, NOISE = (64, 64), 2.0
PILOT = 8  # patches whose records set the signal's level


def simulate(
    sections: str,
    *,
    out: Path,
    key: str | list[str] | None = None,
    line_bytes: list[int] | None = None,
    patch: tuple[int, int] = PATCH,
    pairs: int = 1600,
    held_out: int = 64,
    noise: float = NOISE,
    vary: float = 0.5,
    survey: Survey = Survey(),
    like: Path | None = None,
    seed: int = 0,
    workers: int | None = None,
) -> None:
    """Simulate training pairs from migrated sections. Run it again to resume.

    Args:
        sections: A file of sections with axes (time or depth, trace), or a wildcard pattern.
        out: The HDF5 file to write.
        key: The array or arrays of the file that hold the sections.
        line_bytes: The header bytes of a SEG-Y file's inline and crossline, or [] for one line.
        patch: Samples and traces of a patch.
        pairs: Training pairs.
        held_out: Validation pairs, and again test pairs, from regions that training never sees.
        noise: The records' noise, as a multiple of the signal's root mean square.
        vary: The share of the training patches that get another stretch, dip, spectrum and
            amplitude, so that the model serves other surveys.
        survey: The acquisition and the background.
        like: Another file of pairs. Copy its patch, survey, amplitude and noise, and write only
            `held_out` test pairs: a test of that file's model on new geology.
        seed: Chooses the patches and the noise.
        workers: Processes. By default one with a GPU, and else every core if the job is long.
    """
    require(min(pairs, held_out) >= 1, "`pairs` and `held_out` must be at least 1")
    require(0 <= noise < math.inf, f"`noise` is {noise}; it must be zero or positive")
    require(0 <= vary <= 1, f"`vary` is {vary}; it must lie in [0, 1]")
    require(seed >= 0, f"`seed` is {seed}; it must be zero or positive")
    recipe: dict = {"patch": list(patch), "survey": asdict(survey), "noise": noise}
    if like:
        require(
            (tuple(patch), noise, survey) == (PATCH, NOISE, Survey()),
            "`like` sets the patch, the noise and the survey; leave those options out",
        )
        recipe = _recipe(like)
    born = Born(Survey(**recipe["survey"]), tuple(recipe["patch"]))
    source = Input(sections, key, Reading(line_bytes=line_bytes))
    found, notes = fitting(open_sections(source, recipe["patch"]).sections, recipe["patch"])
    parts = split_patches(found, recipe["patch"], whole=True)
    for note in *notes, *parts[0].notes:
        print(note)
    rng = np.random.default_rng(seed)
    counts = [held_out] * 3 if like else [pairs, held_out, held_out]
    corners = [rng.permutation(part.corners)[:n] for part, n in zip(parts, counts, strict=True)]
    split = np.repeat([0, 1, TEST], [len(found) for found in corners])
    patches = Patches(parts[0].sections, parts[0].patch, np.concatenate(corners))
    if like:
        patches.corners, split = (
            rng.permutation(patches.corners)[:held_out],
            np.full(held_out, TEST),
        )
        split = split[: len(patches)]
    pilot = patches[np.arange(min(256, len(patches) if like else len(corners[0])))][:, 0]
    rms = float(np.sqrt(np.mean(pilot**2)))
    request = json.dumps([recipe, seed, patches.corners.tolist()]).encode() + pilot.tobytes()
    changed = np.flatnonzero((rng.random(len(split)) < vary) & (split == 0))
    request += changed.tobytes()
    recipe["request"] = hashlib.sha256(request).hexdigest()

    def read(k: int) -> np.ndarray:
        if k in changed:
            return varied(replace(patches, corners=corners[0]), k, np.random.default_rng([seed, k]))
        return patches[np.array([k])][0, 0]

    partial = out.with_name(out.name + ".partial")
    for path in out, partial:
        require(
            not path.exists() or _recipe(path)["request"] == recipe["request"],
            f"{path} was made from other sections or settings; choose another `out`",
        )
    if not out.exists():
        if not partial.exists():
            if not like:
                records = [born(torch.from_numpy(one / rms).float()) for one in pilot[:PILOT]]
                level = rms * float(torch.stack(records).square().mean().sqrt())
                recipe |= {"rms": rms, "noise_level": noise * level}
            shapes = dict.fromkeys(("dm", "rtm"), (len(patches), 1, *patches.patch[::-1]))
            fixed = {"split": split, "corner": patches.corners}
            allocate(partial, shapes, "float32", fixed, recipe=json.dumps(recipe))
        pair = functools.partial(_pair, born, _recipe(partial), rms, seed)
        fill(
            partial,
            pair,
            read,
            len(patches),
            workers or (1 if born.device.type == "cuda" else None),
        )
        partial.replace(out)
    train, validation, test = np.bincount(split, minlength=3)
    print(f"{out} holds {train:,} training, {validation:,} validation and {test:,} test pairs")


def _recipe(path: Path) -> dict:
    require(path.is_file(), f"there is no file {path}")
    with reading(path), h5py.File(path, "r") as file:
        require("recipe" in file.attrs, f"{path} exists and was not written by fdm simulate")
        return json.loads(file.attrs["recipe"])


def _pair(
    born: Born, recipe: dict, rms: float, seed: int, number: int, patch: np.ndarray
) -> dict[str, np.ndarray]:
    # The operator is linear, so unit amplitude keeps float32 in range for any units.
    unit = torch.from_numpy(patch / rms).float()
    state = int(np.random.SeedSequence([seed, number]).generate_state(1)[0])
    noise = born.noise(torch.Generator().manual_seed(state))
    image = born.image(unit, noise * (recipe["noise_level"] / recipe["rms"]))
    return {"dm": recipe["rms"] * unit.numpy().T, "rtm": recipe["rms"] * image.numpy().T}
