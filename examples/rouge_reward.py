"""A reward for summaries: their ROUGE against the file's `completion`.

rlhf-ext train --prompts posts.jsonl --reward examples/rouge_reward.py:score ...
"""

import statistics

from rouge_score.rouge_scorer import RougeScorer

SCORER = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)


def score(prompts: list[str], responses: list[str], completion: list[str]) -> list[float]:
    """The mean of the three F1s, times 20: PPO's defaults suit scores of a few units."""
    results = map(SCORER.score, completion, responses)
    return [20 * statistics.fmean(one.fmeasure for one in three.values()) for three in results]
