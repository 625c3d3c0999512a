"""Frechet distances between features of masks, by the protocol of Lim et al."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn

from fdm.diffusion.basis import Basis
from fdm.errors import FdmError, first_line, require

Name = Literal["resnet18", "inception", "fid"]

NETWORKS = {
    "resnet18": "timm/resnet18.a1_in1k, third stage, averaged",
    "inception": "timm/inception_v3.tv_in1k, last pooling; not comparable with published FID",
    "fid": "Inception 2015-12-05 through torch-fidelity",
}
SIZE, BATCH = 64, 50


def masks(fields: np.ndarray) -> Tensor:
    """Signed distances (n, 1, *grid) to uint8 images (n, 3, 64, 64) with the ink at 255."""
    basis = Basis(("cosine", "cosine"))
    fine = basis.synthesize(basis.analyze(torch.tensor(fields).float()), (SIZE, SIZE))
    return (255 * (fine < 0).to(torch.uint8)).expand(-1, 3, -1, -1)


class TimmFeatures(nn.Module):
    def __init__(self, name: Name, weights: Path | None) -> None:
        super().__init__()
        import timm

        self.small = name == "resnet18"
        self.num_features = 256 if self.small else 2048  # torchmetrics reads this
        model = NETWORKS[name].split(",")[0].removeprefix("timm/")
        self.network: Any = timm.create_model(model, pretrained=not weights, num_classes=0)
        if weights:
            found = timm.models.load_checkpoint(self.network, str(weights), strict=False)
            extra = [key for key in found.unexpected_keys if not key.startswith(("fc.", "Aux"))]
            require(
                not (found.missing_keys or extra),
                f"it lacks {len(found.missing_keys)} tensors and has {len(extra)} others",
            )

    def forward(self, images: Tensor) -> Tensor:
        x = images / 127.5 - 1
        if self.small:
            stages = {"indices": [3], "stop_early": True, "intermediates_only": True}
            return self.network.forward_intermediates(x, **stages)[0].mean((2, 3))
        return self.network(nn.functional.interpolate(x, size=299, mode="bilinear"))


class FeatureDistance:
    """The distance from any set of fields to one reference set."""

    def __init__(
        self, name: Name, reference: Iterable[np.ndarray], weights: Path | None = None
    ) -> None:
        from torchmetrics.image.fid import FrechetInceptionDistance

        try:
            if name == "fid" and weights:  # torch-fidelity would unpickle anything
                torch.load(weights, map_location="cpu", weights_only=True)
            self.metric = FrechetInceptionDistance(
                2048 if name == "fid" else TimmFeatures(name, weights).eval(),
                feature_extractor_weights_path=str(weights) if weights else None,
                reset_real_features=False,
                antialias=False,
            ).to("cuda" if torch.cuda.is_available() else "cpu")
        except Exception as error:  # downloads and weight files fail in many ways
            remedy = "pass its own" if weights else "connect to the internet, or pass a file"
            raise FdmError(
                f"cannot get the weights of {name} from {weights or 'their home'} "
                f"({first_line(error)}); {remedy} as `weights`"
            ) from error
        for fields in reference:
            self._add(fields, real=True)

    @torch.no_grad()
    def _add(self, fields: np.ndarray, real: bool) -> None:
        for start in range(0, len(fields), BATCH):
            self.metric.update(masks(fields[start : start + BATCH]).to(self.metric.device), real)

    def __call__(self, fields: np.ndarray) -> float:
        self.metric.reset()
        self._add(fields, real=False)
        return float(self.metric.compute())
