"""Measures of summaries: ROUGE, the lead-3 baseline, and copying."""

import statistics
from collections.abc import Mapping, Sequence

from rlhf_ext import _data
from rlhf_ext._lm import TextCodec, stop_rule
from rlhf_ext._settings import SamplingSettings

_ROUGES = ("rouge1", "rouge2", "rougeL")
# In a script with no spaces between words, each character counts as one.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_WORD = rf"[{_UNSPACED}]|[^\W{_UNSPACED}]+"


def _sentences(text: str) -> list[str]:
    return [sentence for part in _data.paragraphs(text) for sentence in _data.sentences(part)]


def lead_3(sources: Sequence[str], text: TextCodec, config: SamplingSettings) -> list[str]:
    """The lead-3 baseline: each source's first three sentences, ended as a response would be."""
    rule, rows = stop_rule(text, config), []
    for source in sources:
        ids = text.tokenizer(
            " ".join(_sentences(source)[:3]), add_special_tokens=False, verbose=False
        )["input_ids"]
        rows.append(ids[: rule.length(ids)][: config.max_response_tokens])
    return text.decode(rows)


class _AnyScript:
    """ROUGE's own tokenizer, which drops all letters but a to z, extended to every script."""

    def __init__(self) -> None:
        from rouge_score.tokenizers import DefaultTokenizer

        self._english = DefaultTokenizer(use_stemmer=True)

    def tokenize(self, text: str) -> list[str]:
        parts = (self._english.tokenize(w) if w.isascii() else [w] for w in _words(text))
        return [token for part in parts for token in part]


def rouge(summaries: Sequence[str], references: Sequence[str]) -> dict[str, float]:
    """The mean ROUGE-1, -2 and -L, their mean, and ROUGE-Lsum: F1 with stemming, out of 100.

    ROUGE-L takes a text as one sequence, and Lsum matches it sentence by sentence.
    """
    from rouge_score.rouge_scorer import RougeScorer

    scorer = RougeScorer(names := [*_ROUGES, "rougeLsum"], tokenizer=_AnyScript())
    scores = [
        scorer.score(*("\n".join(_sentences(text)) for text in pair))
        for pair in zip(references, summaries, strict=True)
    ]
    means = {name: 100 * statistics.fmean(s[name].fmeasure for s in scores) for name in names}
    return means | {"rouge_mean": statistics.fmean(means[name] for name in _ROUGES)}


def _words(text: str) -> list[str]:
    import regex

    return regex.findall(_WORD, text.casefold())


def copying(summaries: Sequence[str], sources: Sequence[str]) -> dict[str, float | None]:
    """The share of n-grams and sentences that are in their source, case and punctuation aside."""
    found: dict[str, list[bool]] = {}
    for summary, source in zip(summaries, sources, strict=True):
        words, within = _words(summary), f" {' '.join(_words(source))} "
        runs = {
            f"{n}-grams": [words[i : i + n] for i in range(len(words) - n + 1)]
            for n in (1, 2, 3, 4)
        }
        runs["sentences"] = list(filter(None, map(_words, _sentences(summary))))
        for name, some in runs.items():
            found.setdefault(name, []).extend(f" {' '.join(run)} " in within for run in some)
    return {name: statistics.fmean(hits) if hits else None for name, hits in found.items()}


def summary_measures(
    sources: Sequence[str], summaries: Sequence[str], true_summaries: Mapping[str, str]
) -> dict[str, object]:
    """How much the summaries copy, and their ROUGE if the true ones are known."""
    scores = rouge(summaries, [true_summaries[s] for s in sources]) if true_summaries else {}
    return {**scores, "copied": copying(summaries, sources)}
