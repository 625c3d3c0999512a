"""MNIST digits as signed distance functions, by the recipe of Lim et al."""

import gzip
import hashlib
import struct
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from filelock import FileLock
from PIL import Image
from platformdirs import user_cache_path
from scipy.ndimage import distance_transform_edt
from tqdm import tqdm

from fdm.data.base import Examples, FieldData
from fdm.data.batches import Split
from fdm.diffusion.basis import Basis
from fdm.errors import FdmError, first_line, require
from fdm.io.array import reading
from fdm.io.files import replacing
from fdm.space.axis import Axis
from fdm.space.layout import Layout

MIRROR = "https://ossci-datasets.s3.amazonaws.com/mnist"
EXCERPT = Path(__file__).with_name("mnist-5000-idx3-ubyte.gz")
MD5 = {  # of the content without gzip
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
}
SIZE = 32


def read_idx(path: Path) -> np.ndarray:
    with reading(path):
        content = path.read_bytes()
        if path.suffix.lower() == ".gz":
            content = gzip.decompress(content)
    magic, *shape = struct.unpack(">4i", content[:16].ljust(16))
    require(
        magic == 2051 and min(shape) > 0 and len(content) == 16 + np.prod(shape),
        f"{path} is truncated or is not an idx file of images",
    )
    return np.frombuffer(content, np.uint8, offset=16).reshape(shape)


def signed_distance(digit: np.ndarray) -> np.ndarray:
    """Negative inside the ink, in units of the image's width."""
    resized = Image.fromarray(digit).resize((SIZE, SIZE), Image.Resampling.BILINEAR)
    ink = np.asarray(resized) >= 128
    distance = distance_transform_edt(~ink) - distance_transform_edt(ink)
    return (distance / SIZE).astype(np.float32)


def _cache() -> Path:
    folder = user_cache_path("fdm")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise FdmError(
            f"cannot write to the cache {folder} ({error.strerror}); set XDG_CACHE_HOME"
        ) from error
    return folder


def cached_distances(digits: np.ndarray) -> np.ndarray:
    """(digit, 1, 32, 32), computed by the first process that needs it."""
    name = f"mnist-sdf-{hashlib.sha256(digits.data).hexdigest()[:16]}.npy"
    path = _cache() / name
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            fields = np.stack([*map(signed_distance, tqdm(digits, "Distance fields", leave=False))])
            with replacing(path) as temporary, temporary.open("wb") as file:
                np.save(file, fields[:, None])
    with reading(path):
        return np.load(path)


class MnistSdf(FieldData):
    """MNIST (LeCun, Cortes and Burges) as signed distance functions.

    Args:
        root: A folder with the idx files, gzipped or not. It is only read. Without it the files
            are downloaded into the user's cache folder.
        excerpt: Use the 5,000 digits that come with fdm.
        resolution: The training grid. Fields are computed at 32 and upsampled by their series.
        mirror: Where to download from.
    """

    def __init__(
        self,
        *,
        root: Path | None = None,
        excerpt: bool = False,
        resolution: int = SIZE,
        mirror: str = MIRROR,
        **loading: Any,
    ) -> None:
        super().__init__(**loading)
        require(resolution >= SIZE, f"`resolution` is {resolution}; it must be at least {SIZE}")
        self.root, self.excerpt = root and Path(root), excerpt
        self.resolution, self.mirror = resolution, mirror

    def open(self) -> Examples:
        if self.excerpt:
            digits = read_idx(EXCERPT)
            fields = cached_distances(digits)
            train, validation, test = np.split(fields[_shuffled(len(fields))], [-500, -250])
        else:
            digits, unseen = (read_idx(self.find(name)) for name in MD5)
            fields, test = cached_distances(digits), cached_distances(unseen)
            held_out = max(1, len(fields) // 100)
            train, validation = np.split(fields[_shuffled(len(fields))], [-held_out])
        parts = [Split(_Upsampled(part, self.resolution)) for part in (train, validation, test)]
        return Examples(
            layout=Layout(axes=[Axis(size=self.resolution)] * 2, picture="mask"),
            train=parts[0],
            validation=parts[1],
            test=parts[2],
            identity={"checksum": hashlib.sha256(digits.data).hexdigest()[:16]},
        )

    def find(self, name: str, md5: str | None = None) -> Path:
        cache = _cache()
        spellings = [name, name + ".gz", name.replace("-idx", ".idx")]
        folders = [self.root, self.root / "MNIST" / "raw"] if self.root else []
        with FileLock(cache / "mnist.lock"):
            for path in (folder / one for folder in [*folders, cache] for one in spellings):
                if path.is_file():
                    return path
            from torchvision.datasets import utils  # which takes a second

            try:
                with tempfile.TemporaryDirectory(dir=cache) as folder:
                    utils.download_and_extract_archive(f"{self.mirror}/{name}.gz", folder)
                    if not utils.check_integrity(Path(folder, name), md5 or MD5[name]):
                        raise ValueError("wrong checksum")
                    return Path(folder, name).replace(cache / name)
            except Exception as error:  # the network, HTTP and gzip fail in many ways
                raise FdmError(
                    f"MNIST's {name} is not in {self.root or cache} and the download failed "
                    f"({first_line(error)}); connect to the internet, or put the idx files in a "
                    "folder and pass it as `root`. configs/demo.yaml needs neither"
                ) from error


def _shuffled(count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(count)  # MNIST's own order is not random


class _Upsampled:
    def __init__(self, fields: np.ndarray, size: int) -> None:
        self.fields, self.size = fields, size

    def __len__(self) -> int:
        return len(self.fields)

    def __getitem__(self, indices: np.ndarray) -> np.ndarray:
        if self.size == SIZE:
            return self.fields[indices]
        basis = Basis(("cosine", "cosine"))
        coefficients = basis.analyze(torch.from_numpy(self.fields[indices]))
        return basis.synthesize(coefficients, [self.size] * 2).numpy()
