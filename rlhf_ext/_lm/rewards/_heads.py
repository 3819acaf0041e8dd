"""A score head on a causal language model, for the types that have no classifier class."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from rlhf_ext._errors import UserValueError
from rlhf_ext._lm.models import _loading
from rlhf_ext._lm.models._model import width_of

_WEIGHT = "score.weight"


def load_with_one_output(name: str, device: torch.device) -> tuple[Any, Any]:
    """Loads the language model `name` with a new head that has one output, and its tokenizer."""
    from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING as classifiers

    with _loading.quietly():  # Hides the warning that the head is new.
        if type(_loading.config_of(name)) in classifiers:
            return _loading.load(_loading.CLASSIFIER, name, device, new_head=True)
        return _with_head(name, device)


def load_with_saved_head(name: str, device: torch.device) -> tuple[Any, Any]:
    """Loads a language model that was saved with the head that this module adds."""
    from safetensors import safe_open
    from transformers.utils import cached_file

    with _loading.quietly():  # Hides the warning that the head is not the model's.
        model, tokenizer = _with_head(name, device)
    folder = Path(cached_file(model.name_or_path, "config.json")).parent
    for path in folder.glob("*.safetensors"):
        if _WEIGHT in set((file := safe_open(path, "pt")).keys()):
            model.score.load_state_dict({"weight": file.get_tensor(_WEIGHT)})
            return model, tokenizer
    raise UserValueError(f"could not load the model {name}: it has no weights for {_WEIGHT}")


def _with_head(name: str, device: torch.device) -> tuple[Any, Any]:
    model, tokenizer = _loading.load_causal_lm(name, device, new_head=True)
    model.score = nn.Linear(width_of(model), 1, bias=False, device=device)
    model.config.num_labels = 1
    return model, tokenizer
