"""The model that a policy is distilled from."""

from dataclasses import replace
from typing import Any

import torch

from rlhf_ext import hf
from rlhf_ext._errors import UserValueError
from rlhf_ext._lm.models._episodes import Episodes
from rlhf_ext._lm.models._loading import load_tokenizer
from rlhf_ext._lm.models._model import LanguageModel
from rlhf_ext._lm.models._running import running


class Teacher:
    """A language model that has the student's tokenizer, and is never trained.

    Args:
        kind: the divergence, as in `token_divergence`.
    """

    def __init__(self, model: Any, student: LanguageModel, tokenizer: Any, kind: str) -> None:
        hf.path_of_lm(hf.Model(model, "teacher").module.eval(), "teacher")
        if model is student.model:
            raise UserValueError("teacher must be another model than the one that is trained")
        _check_same_tokens(model, tokenizer)
        self.model, self._config, self._kind = model, student.config, kind
        self._size, self._tokens = hf.Model(model).vocabulary, len(tokenizer)
        own_size = hf.Model(student.model).vocabulary
        if self._size < min(self._tokens, own_size):
            raise UserValueError(
                f"teacher must have the model's tokenizer, but it takes {self._size} ids and the "
                f"tokenizer has {self._tokens}"
            )
        # Past the tokenizer's ids, a head is only padded.
        self._vocab_size = None if own_size == self._size else min(self._tokens, own_size)

    @torch.no_grad()
    def outputs(self, episodes: Episodes) -> hf.TeacherOutputs:
        """Runs the teacher on one micro-batch."""
        # The student may have drawn an id of its padding, which the teacher does not have.
        known = replace(episodes, tokens=episodes.tokens.clamp(max=self._size - 1))
        options: dict[str, Any] = {"kind": self._kind, "temperature": self._config.temperature}
        with running(self.model, self._config.bf16):
            given = hf.Model(self.model), known.batch()
            return hf.TeacherOutputs(*given, True, self._vocab_size, **options)


def _check_same_tokens(teacher: Any, tokenizer: Any) -> None:
    """Refuses a teacher that was saved with another tokenizer. Only added tokens may differ."""
    try:
        other = load_tokenizer(teacher.name_or_path) if teacher.name_or_path else tokenizer
    except UserValueError:  # It was saved with none.
        return
    added = {*tokenizer.added_tokens_decoder, *other.added_tokens_decoder}
    ours, theirs = ({i: text for text, i in x.get_vocab().items()} for x in (tokenizer, other))
    for token in sorted((ours.keys() | theirs.keys()) - added):
        if ours.get(token) != theirs.get(token):
            raise UserValueError(
                f"teacher must have the model's tokenizer, but the id {token} is "
                f"{theirs.get(token)!r} for {teacher.name_or_path}, and {ours.get(token)!r} for "
                "the model"
            )
