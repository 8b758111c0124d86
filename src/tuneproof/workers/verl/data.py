"""The datasets that verl loads by name. They hold the schedule's rows as the shared renderer made them, in order."""

import json
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import Dataset


class _JsonDataset(Dataset):
    def __init__(self, data_files: str | None = None, parquet_files: str | None = None, **_: Any) -> None:
        self._rows = json.loads(Path(str(data_files or parquet_files)).read_bytes())

    def __len__(self) -> int:
        return len(self._rows)


class SupervisedDataset(_JsonDataset):
    """verl's own dataset would render the turns itself, and put loss on the line break after a stop token."""

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        ids, mask = map(torch.tensor, self._rows[index])
        return {"input_ids": ids, "position_ids": torch.arange(len(ids)), "loss_mask": mask}


class PromptDataset(_JsonDataset):
    def __getitem__(self, index: int) -> dict[str, int]:
        """Return the index of an example in place of a prompt, because the driver renders it."""
        return {"raw_prompt": self._rows[index]}
