"""The best valid sequence of tags, in a graph: `TagGrammar.best_tags` for many texts at once."""

from collections.abc import Callable, Sequence

from bert_blocks.text.tag_grammar import TagGrammar
from bert_blocks.text.viterbi import FORBIDDEN, Operations, Transitions, best_paths
from keras_bert_blocks.graph_tokenizer import arrays
from keras_bert_blocks.graph_tokenizer.arrays import Array, previous, where
from keras_bert_blocks.graph_tokenizer.tables import take

State = Sequence[Array]


def best_tags(grammar: TagGrammar, logits: Array, texts: Array, count: Array) -> Array:
    """Takes the logits of `count` texts' words, end to end after one word that is not there.

    `texts` has the number of each word's text. Mostly each word's likeliest tag already makes a
    valid sequence, and the search is then not run.
    """
    likeliest, numbers = logits.argmax(), arrays.positions(texts)
    is_first = (texts != previous(texts)) | (numbers < 2)
    is_valid = grammar.allows(where(is_first, grammar.edge, previous(likeliest)), likeliest, take)
    if grammar.stays_open.any():
        is_last = arrays.concatenate([is_first.astype("int32"), [1]])[1:] > 0
        is_valid &= ~is_last | (take(grammar.stays_open, likeliest) == 0)

    def search() -> list[Array]:
        sizes = arrays.add_at(texts, numbers > 0, count[None])
        firsts, steps = sizes.cumsum() - sizes + 1, arrays.arange(sizes.max())[:, None]
        is_real = steps < sizes
        scores = logits[where(is_real, firsts + steps, 0)]
        paths = best_paths(_OPERATIONS, scores, is_real, sizes.max(), _transitions(grammar))
        return [paths.reshape(-1)[arrays.maximum(numbers - firsts[texts], 0) * count + texts]]

    return arrays.replace_if((~is_valid & (numbers > 0)).any(), search, [likeliest])[0]


def _transitions(grammar: TagGrammar) -> Transitions:
    """Worked out as the graph runs, since a stored table would grow with the square of the tags."""
    tags, edge = arrays.arange(grammar.edge), arrays.as_array([grammar.edge])
    pairs = (edge, tags), (tags, tags[:, None]), (tags, edge)
    return Transitions(*(where(grammar.allows(*pair, take), 0.0, FORBIDDEN) for pair in pairs))


def _repeat(count: Array, step: Callable[[Array, State], State], state: State) -> State:
    def advance(number: Array, *values: Array) -> State:
        return [number + 1, *step(number, values)]

    return arrays.loop(lambda number, *_: number < count, advance, 0, *state)[1:]


_OPERATIONS = Operations(
    max=Array.max,
    argmax=Array.argmax,
    where=where,
    expand_dims=lambda values, axis: values[(*[slice(None)] * axis, None)],
    zeros_like=lambda values: values.astype("int32") * 0,
    pick=lambda table, columns: table.reshape(-1)[
        arrays.positions(columns) * table.shape[1] + columns
    ],
    put=arrays.put,
    repeat=_repeat,
)
