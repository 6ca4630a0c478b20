"""How well vectors find the passages that answer each query."""

import numbers
from collections.abc import Callable

import numpy as np

from bert_blocks.tasks.shared.familiarity import unit_length
from bert_blocks.tasks.shared.types import Inputs, Targets, UserData
from bert_blocks.text.inputs import as_list, as_texts

#: For each query, the gain of each passage that has been judged. Above 0 is relevant.
Judgements = dict[str, dict[str, float]]
_TOP = 10
_RECALL_AT = (1, 10, 100)
_SCORES_AT_ONCE = 1 << 22


def judgements(inputs: Inputs, targets: Targets, corpus: Inputs) -> Judgements:
    """Reads `(query, passage, *negatives)` with optional grades, or queries and their passages."""
    judged: Judgements = {}
    for number, item in enumerate(inputs):
        target, where = 1 if targets is None else targets[number], f"y[{number}]"
        if isinstance(item, tuple):
            query, passage, *negatives = item
            gains = dict.fromkeys(negatives, 0.0) | {passage: max(float(target), 0)}
        else:
            query, gains = item, dict.fromkeys(_relevant(target, corpus, where), 1.0)
        known = judged.setdefault(query, {})
        for passage, gain in gains.items():
            known[passage] = max(gain, known.get(passage, 0))
    return judged


def _relevant(target: UserData, corpus: Inputs, where: str) -> Inputs:
    """The passages in a target, which is one, its index in the corpus, or a list of either."""
    if isinstance(target, set) or not np.isscalar(target):
        listed = sorted(target) if isinstance(target, set) else as_list(target, where)
        return [passage for each in listed for passage in _relevant(each, corpus, where)]
    if isinstance(target, str | bytes):
        return as_texts([target], where)
    if not (isinstance(target, numbers.Integral) and 0 <= int(target) < len(corpus)):
        raise ValueError(
            f"`{where}` must be a passage, or an index into the {len(corpus)} passages of "
            f"`corpus`. Received: {target!r}"
        )
    return [corpus[int(target)]]


def retrieval_scores(
    judged: Judgements, corpus: Inputs, embed: Callable[[list[str]], np.ndarray]
) -> dict[str, float]:
    """Means over the queries that have a relevant passage. Passages are ranked by cosine."""
    passages = list(dict.fromkeys([*corpus, *(p for gains in judged.values() for p in gains)]))
    places = {passage: place for place, passage in enumerate(passages)}
    queries = [query for query, gains in judged.items() if any(gains.values())]
    if not queries:
        raise ValueError("No query has a relevant passage, so there is nothing to search for.")
    asked, stored = unit_length(embed(queries)), unit_length(embed(passages))
    rows, step = [], max(_SCORES_AT_ONCE // len(passages), 1)
    for start in range(0, len(queries), step):
        block = asked[start : start + step] @ stored.T
        for query, cosines in zip(queries[start : start + step], block, strict=True):
            gains = {places[passage]: gain for passage, gain in judged[query].items() if gain}
            if query in places and places[query] not in gains:
                cosines[places[query]] = -np.inf  # A query does not find itself.
            rows.append(_query_scores(cosines, gains))
    means = {name: float(np.mean([row[name] for row in rows])) for name in rows[0]}
    return {"queries": len(queries), "passages": len(passages), **means}


def _query_scores(cosines: np.ndarray, gains: dict[int, float]) -> dict[str, float]:
    relevant = sorted(gains, key=lambda place: (-cosines[place], gains[place]))
    others = np.delete(cosines, relevant)
    # Ties and NaN count against the model, or one that gave every text one vector would be perfect.
    ranks = np.array([(~(others < cosines[p])).sum() + n for n, p in enumerate(relevant, 1)])
    found = np.array([gains[place] for place in relevant])
    best = np.sort(found)[::-1][:_TOP]
    ideal = (best / np.log2(np.arange(len(best)) + 2)).sum()
    return {
        f"mrr@{_TOP}": (ranks[0] <= _TOP) / ranks[0],
        f"ndcg@{_TOP}": (found / np.log2(ranks + 1))[ranks <= _TOP].sum() / ideal,
        **{f"recall@{top}": np.mean(ranks <= top) for top in _RECALL_AT},
    }
