"""Which device trains. A GPU that torch cannot use is an error, and never a slow run on the CPU."""

import os
import shutil
import subprocess

import torch

from fdm.errors import FdmError, first_line

REMEDY = "install a torch that suits the driver and the card, or set `accelerator='cpu'`"


def choose_accelerator() -> str:
    """CUDA or the CPU. Apple's GPUs lack float64."""
    if torch.cuda.is_available():
        return "cuda"
    if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and (card := _card()):
        cause = f"torch {torch.__version__} was built without CUDA"
        if torch.version.cuda:
            try:
                torch.cuda.init()
            except RuntimeError as error:
                cause = f"torch needs CUDA {torch.version.cuda}: {first_line(error)}"
        raise FdmError(f"this machine has a GPU ({card}) that cannot be used ({cause}); {REMEDY}")
    return "cpu"


def _card() -> str:
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        answer = subprocess.run(query, capture_output=True, text=True)
        if answer.stdout.strip() and not answer.returncode:
            return answer.stdout.splitlines()[0].replace(", ", ", driver ")
    return "CUDA" if torch.cuda.device_count() else ""


def require_usable(device: torch.device) -> None:
    """torch calls a card available even if it has no kernels for it."""
    try:
        float(torch.ones(1, dtype=torch.float64, device=device) + 1)
    except (RuntimeError, TypeError) as error:
        raise FdmError(f"torch cannot use {device} ({first_line(error)}); {REMEDY}") from error


def has_fast_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU with {(threads := torch.get_num_threads())} thread{'s' * (threads > 1)}"
