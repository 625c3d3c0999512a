"""A small classifier of digit masks. It sees a digit's shape, where ResNet-18 sees its texture."""

import gzip
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from fdm.sampling.noise import seeded

STEPS, BATCH, SURE = 1500, 128, 0.9


def frechet(a: Tensor, b: Tensor) -> float:
    """Between Gaussians fitted to two sets of rows."""
    first, second = a.double().T.cov(), b.double().T.cov()
    shared = torch.linalg.eigvals(first @ second).real.clamp(min=0).sqrt().sum()
    return float((a.mean(0) - b.mean(0)).square().sum() + (first + second).trace() - 2 * shared)


class Reader:
    """It learns the labels of `fields`, and measures distances to `reference`."""

    def __init__(self, fields: np.ndarray, labels: Path, reference: np.ndarray) -> None:
        content = labels.read_bytes()
        content = gzip.decompress(content) if labels.suffix == ".gz" else content
        digits = torch.tensor(np.frombuffer(content, np.uint8, offset=8)).long()
        with seeded(0):
            layers = []
            for inputs, outputs in (1, 16), (16, 32), (32, 64):
                layers += [nn.Conv2d(inputs, outputs, 4, 2, 1), nn.ReLU()]
            self.body = nn.Sequential(*layers, nn.Flatten(), nn.Linear(1024, 64), nn.ReLU())
            self.head = nn.Linear(64, 10)
            optimizer = torch.optim.Adam([*self.body.parameters(), *self.head.parameters()])
            for rows in torch.randint(len(fields), (STEPS, BATCH)):
                optimizer.zero_grad()
                logits = self.head(self.features(fields[rows]))
                nn.functional.cross_entropy(logits, digits[rows]).backward()
                optimizer.step()
        self.body.requires_grad_(False)
        self.reference = self.features(reference)

    def features(self, fields: np.ndarray) -> Tensor:
        return self.body(torch.tensor(fields < 0).float())

    def __call__(self, fields: np.ndarray) -> tuple[float, float]:
        """The Frechet distance of its last features, and the share that it is not sure of."""
        features = self.features(fields)
        unsure = self.head(features).softmax(1).amax(1) < SURE
        return frechet(features, self.reference), float(unsure.float().mean())
