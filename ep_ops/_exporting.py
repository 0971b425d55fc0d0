"""Tells ``torch.export`` from ``torch.compile``."""

import torch


def is_exporting() -> bool:
    """``torch.compiler.is_exporting()``, which the Dynamo of torch 2.11 answers with True under any compile."""
    flag: bool | None = getattr(torch.compiler, "_is_exporting_flag", None)
    return torch.compiler.is_exporting() if flag is None else flag
