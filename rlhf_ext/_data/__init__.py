"""Reads data files: text, tables, conversations, prompts and books."""

from rlhf_ext._data._completions import COMPLETIONS, read_completions
from rlhf_ext._data._conversations import Turn, as_tool, text_or_turns, transcript, turn
from rlhf_ext._data._display import (
    REASONING_FIELDS,
    STYLES,
    blocks_of,
    side_by_side,
    unsigned_zeros,
)
from rlhf_ext._data._eval_prompts import left_for_training, read_eval_prompts
from rlhf_ext._data._held_out import HELD_OUT, HoldOut, opening_of, without
from rlhf_ext._data._order import shuffled
from rlhf_ext._data._prompts import OPENINGS, as_prompts, read_prompts, read_prose
from rlhf_ext._data._prose import paragraphs, passages, sentences, wrapped_at
from rlhf_ext._data._reader import RowReader, warn_of_unused
from rlhf_ext._data._reading import check_version, read_json, read_text
from rlhf_ext._data._record import (
    Prompt,
    PromptLike,
    columns_of,
    distinct,
    fields_of,
    for_rollout,
    options_of,
    place_of,
    text_of,
    turns_of,
)
from rlhf_ext._data._rows import Row, column_name, is_blank, parsed
from rlhf_ext._data._seeded_split import SeededSplit
from rlhf_ext._data._tables import is_table, read_rows
from rlhf_ext._data._weights import LOSS_FIELDS, is_row_weight
from rlhf_ext._data._writing import replacing, staging, write_text, writing
