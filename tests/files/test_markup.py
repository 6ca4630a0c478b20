"""Slots that are marked in a text, and the links and code that only look like them."""

import csv
import io
import json
import time
import tracemalloc
from pathlib import Path

import openpyxl
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bert_blocks.files.examples import Examples
from bert_blocks.files.marked_texts import marked_spans
from bert_blocks.reading import iter_inputs, read_examples

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CASES = Path(__file__).parent / "cases"
MARKED = ["weather in [London](city) [tomorrow](date)", "what is my balance"]
INTENTS = ["get_weather", "check_balance"]
SPANS = [[(11, 17, "city"), (18, 26, "date")], []]
TAGS = ["O", "B-city", "B-date", "I-city", "I-date"]
EXPECTED = Examples(
    ["weather in London tomorrow", "what is my balance"],
    list(zip(INTENTS, SPANS, strict=True)),
    {"intents": sorted(INTENTS), "slots": TAGS},
    "intent_slots",
)


@pytest.fixture
def table(write):
    def table(*texts, label="intent"):
        rows = io.StringIO()
        csv.writer(rows).writerows([("text", label), *((text, "ask") for text in texts)])
        return write("a.csv", rows.getvalue())

    return table


def slots(examples, row=0):
    """Each slot of an example as its words and its name."""
    return [(examples.inputs[row][a:b], name) for a, b, name in examples.targets[row][1]]


@pytest.mark.parametrize("task", [None, "intent_slots"])
@pytest.mark.parametrize("label", ["intent", "label", "意图"])
def test_markup_is_read_in_every_kind_of_table(tmp_path, label, task):
    frame = pd.DataFrame({"text": MARKED, label: INTENTS})
    frame.to_csv(tmp_path / "a.csv", index=False)
    frame.to_csv(tmp_path / "a.tsv", sep="\t")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    frame.to_json(tmp_path / "a.json")
    frame.to_parquet(tmp_path / "a.parquet")
    book = openpyxl.Workbook()
    for row in [list(frame), *frame.to_numpy().tolist()]:
        book.active.append(row)
    book.save(tmp_path / "a.xlsx")
    for path in [CASES / "markup.csv", *tmp_path.iterdir()]:
        assert read_examples(path, task=task) == EXPECTED, path
        assert list(iter_inputs(path, task=task)) == EXPECTED.inputs


def test_marked_texts_without_intents_are_for_a_tagger(write):
    expected = Examples(EXPECTED.inputs, SPANS, TAGS, "token_classification")
    assert read_examples(write("a.txt", "\n".join(MARKED))) == expected
    assert read_examples(CASES / "markup.csv", task="token_classification") == expected


def test_a_classifier_gets_the_texts_without_their_markup():
    with pytest.warns(UserWarning, match="does not learn.*markup=False"):
        found = read_examples(CASES / "markup.csv", task="classification")
    assert (found.inputs, found.targets) == (EXPECTED.inputs, INTENTS)
    assert read_examples(CASES / "markup.csv", markup=False).inputs == MARKED


@pytest.mark.parametrize(
    ("marked", "text", "expected"),
    [
        ("😀 to [ São Paulo ](city)!", "😀 to  São Paulo !", [("São Paulo", "city")]),
        ("明天[北京](城市)下雨吗", "明天北京下雨吗", [("北京", "城市")]),
        ("[कल](तारीख) का मौसम", "कल का मौसम", [("कल", "तारीख")]),
        ("at [5](hour)[pm](half)", "at 5pm", [("5", "hour"), ("pm", "half")]),
        ("5[kg](unit) for $[8](price)", "5kg for $8", [("kg", "unit"), ("8", "price")]),
        ("[a](n) un[tidy](n)", "a untidy", [("a", "n"), ("tidy", "n")]),
        ("[May](start date)", "May", [("May", "start date")]),
        ("[Oslo](fromloc.city_name)", "Oslo", [("Oslo", "fromloc.city_name")]),
        ("[Help [Live]](song)", "Help [Live]", [("Help [Live]", "song")]),
        ("what`s [Oslo](city)`s time", "what`s Oslo`s time", [("Oslo", "city")]),
        ("п`ять до [Києва](city) о п`ятій", "п`ять до Києва о п`ятій", [("Києва", "city")]),
        ("90`s or [pop](genre) of the 80`s", "90`s or pop of the 80`s", [("pop", "genre")]),
        ("no [4G](data:mobile)", "no 4G", [("4G", "data")]),
        (r"\[sic](x) [Oslo](city) [sic] :[", "[sic](x) Oslo [sic] :[", [("Oslo", "city")]),
        ('[LA]{"entity": "city", "role": "to"}', "LA", [("LA", "city.to")]),
    ],
)
def test_forms_of_markup(table, marked, text, expected):
    found = read_examples(table(marked))
    assert (found.inputs, slots(found)) == ([text], expected)


def test_a_value_in_markup_is_a_synonym(table):
    found = read_examples(table("[NYC](city:New York) at [five](time:17:00) in [Oslo](city:Oslo)"))
    assert found.synonyms == {"NYC": "New York", "five": "17:00"}


LOOKALIKES = [
    "see [the guide](https://example.com/a_(b)) first",
    'see [it](http://example.com "A title"), [it](www.example.com) or [it](example.com/a)',
    "see [it](README.md), [it](../up), [it](/top), [it](#part) or [me](mailto:a@example.com)",
    "call [us](tel:+123), or see [it](data:image/png;base64,AA)",
    "[![build](badge.svg)](https://example.com)",
    "it fails on a[0](x) and f(x)[1](y, z)",
    "type `[Rome](city)` or ```\n[Rome](city)\n```",
    "\x1b[32mpassed\x1b[0m",
    r"\sqrt[3]{x} and [a][b] and [1] (note) and [0, 1) and (0, 1]",
]


def test_links_and_code_stay_text(table):
    assert read_examples(CASES / "not_markup.csv").inputs[1] == "It fails on a[0](x)"
    code = ["handlers[name](event)", "sort(v, [&](auto a) {})", "[it](docs/setup)"]
    for label in ("intent", "label"):
        found = read_examples(table(*LOOKALIKES, *code, label=label))
        assert (found.task, found.inputs) == ("classification", [*LOOKALIKES, *code])


def test_links_and_code_stay_text_beside_slots(table):
    found = read_examples(table("to [Rome](city)", *LOOKALIKES))
    assert found.inputs == ["to Rome", *LOOKALIKES]
    assert read_examples(table("to [Rome](city)", *LOOKALIKES), markup=True) == found
    assert [spans for _, spans in found.targets] == [[(3, 7, "city")]] + [[]] * len(LOOKALIKES)
    path = table("to [Rome](city)", "Pizza[dienst](kind)")
    with pytest.warns(UserWarning, match=r"line 3: '\[dienst\]\(kind\)' looks like code"):
        assert slots(read_examples(path), 1) == []
    assert slots(read_examples(path, markup=True), 1) == [("dienst", "kind")]


@pytest.mark.parametrize(
    "texts",
    [
        ["it crashes", "see [the steps](setup)"],
        ["see [it](https://example.com)", "see [one](setup) and [two](usage)"],
        ["it crashes", "click [here](setup) or [here](usage)"],
        ["it crashes", "see [Setup](setup) and [Getting started](getting-started)"],
        ["it crashes", "see [it](setup), a hit [sic](his words)"],
        ["it crashes", "see [it](setup), as in [1](Smith 2019) and [2](Smith 2019)"],
    ],
)
def test_unclear_marks_stay_text_until_they_are_settled(table, texts):
    path = table(*texts, label="label")
    with pytest.warns(UserWarning, match=r"line 3: .* may be a slot.*markup=True.*markup=False"):
        found = read_examples(path)
    assert (found.task, found.inputs) == ("classification", texts)
    assert read_examples(path, markup=False).inputs == texts
    assert read_examples(path, task="classification").inputs == list(iter_inputs(path)) == texts
    for settled in (read_examples(path, markup=True), read_examples(path, task="intent_slots")):
        assert slots(settled, 1)[0][1] == "setup"


def test_unusual_names_beside_intents_are_announced(table):
    path = table("on [Monday](@sys.date)", "on [Friday](@sys.date)")
    with pytest.warns(UserWarning, match="line 2: .*kept as text.*markup=True"):
        read_examples(path)
    assert slots(read_examples(path, markup=True)) == [("Monday", "@sys.date")]


def test_citations_beside_intents_stay_text(table):
    texts = ["see [1] (below)", "see [2] (below)"]
    assert read_examples(table(*texts)).inputs == texts


def test_a_stray_mark_does_not_change_a_corpus(table):
    texts = ["it crashes"] * 300 + ["see [the steps](setup)", "see [these](setup)"]
    with pytest.warns(UserWarning, match="line 302: .*kept as text"):
        found = read_examples(table(*texts, label="label"))
    assert (found.task, found.inputs) == ("classification", texts)


@pytest.mark.parametrize(
    "text",
    [
        "to [New York(city)",
        "to New York](city)",
        "to [New York](city",
        "to [New York](city on [Monday](date)",
        "to [New York(city) on [Monday](date)",
        "to [New [York](city)",
        "to [New York",
        "to [New York] (city)",
        "to [New York]（city）",
        "to [New York]{city}",
        "to [](city)",
        "to [ ](city)",
        "to [[New](city) York](city)",
        'to [LA]{"entity": "city"',
        "to [LA]{“entity”: “city”}",
        'to [LA]{"entity": 3}',
    ],
)
def test_bad_markup_is_an_error_with_its_line(table, text):
    path = table("to [Rome](city)", text)
    with pytest.raises(ValueError, match=r"a\.csv, line 3: .*like \[New York\]\(city\)"):
        read_examples(path)
    assert list(iter_inputs(path)) == ["to Rome", text]


@pytest.mark.parametrize("texts", [["to [Rome(city)"], ["to [Rome] (city)", "to [Oslo] (city)"]])
def test_bad_markup_is_found_without_any_good_markup(table, texts):
    with pytest.raises(ValueError, match=r"line 2: .*unbalanced or mistyped.*markup=False"):
        read_examples(table(*texts))


def test_two_spellings_of_a_slot_are_announced(table):
    with pytest.warns(UserWarning, match="line 3: 'City' and 'city'"):
        read_examples(table("[Rome](city)", "[Oslo](City)"))


@pytest.mark.parametrize("piece", ["[", "]", "[a", "[a](", "[a]{", "`", "[a](b)", "\\[", "[a] ("])
def test_many_brackets_take_no_longer_than_their_number(write, piece):
    def seconds(count):
        path = write("a.jsonl", [{"text": "[b](b) " + piece * count, "intent": "ask"}])
        start = time.process_time()
        list(iter_inputs(path))
        return time.process_time() - start

    assert seconds(8000) < 30 * seconds(1000) + 0.05


def test_nested_marks_take_no_more_memory_than_their_text(write):
    text = "[" * 3000 + "a] (b)" * 3000
    path = write("a.jsonl", [{"text": text}])
    tracemalloc.start()
    try:
        assert list(iter_inputs(path)) == [text]
        assert tracemalloc.get_traced_memory()[1] < 200 * len(text)
    finally:
        tracemalloc.stop()


def test_blank_span_cells(write):
    expected = [("book_flight", [(7, 11, "city")]), ("get_weather", [])]
    assert read_examples(CASES / "blank_spans.csv").targets == expected
    full = {"text": "fly to Rome", "intent": "book_flight", "spans": [[7, 11, "city"]]}
    bare = {"text": "weather", "intent": "get_weather"}
    for blank in ({}, {"spans": None}, {"spans": " "}, {"spans": float("nan")}):
        path = write("a.jsonl", [bare | blank, full])
        assert read_examples(path).targets == expected[::-1]
        assert read_examples(path, label=["intent", "spans"]).targets == expected[::-1]


def test_a_column_of_spans_may_be_wholly_blank(write):
    path = write("a.csv", "text,intent,spans\nhi,greet,\nbye,leave\n")
    assert read_examples(path).targets == ["greet", "leave"]
    assert read_examples(path, task="intent_slots").targets == [("greet", []), ("leave", [])]
    path = write(
        "a.csv", f"text,intent,spans\n{MARKED[0]},{INTENTS[0]},\n{MARKED[1]},{INTENTS[1]},"
    )
    assert read_examples(path) == read_examples(path, label=["intent", "spans"]) == EXPECTED


def test_markup_fills_a_column_of_empty_lists(write):
    rows = zip(MARKED, INTENTS, strict=True)
    path = write("a.jsonl", [{"text": text, "intent": name, "entities": []} for text, name in rows])
    assert read_examples(path) == read_examples(path, task="intent_slots") == EXPECTED


def test_one_file_may_have_offsets_and_markup(write):
    given = {"text": "[a](b) Rome", "intent": "go", "spans": [[7, 11, "city"]]}
    path = write("a.jsonl", [given, {"text": "to [Oslo](city)", "intent": "go"}])
    found = read_examples(path)
    assert found.inputs == ["[a](b) Rome", "to Oslo"]
    assert [slots(found, row) for row in (0, 1)] == [[("Rome", "city")], [("Oslo", "city")]]
    with pytest.raises(ValueError, match=r"line 1: .* the text marks 'city' too"):
        read_examples(write("a.jsonl", [given | {"text": "[Paris](city)"}]))


def test_a_file_of_intents_with_slots_serves_either_task():
    path = CASES / "blank_spans.csv"
    assert read_examples(path, task="classification").targets == ["book_flight", "get_weather"]
    assert read_examples(path, task="token_classification").targets == [[(7, 11, "city")], []]


def test_markup_in_lists_from_python():
    assert marked_spans(pd.Series(MARKED), INTENTS) == (EXPECTED.inputs, SPANS)
    assert marked_spans(MARKED, EXPECTED.targets) is None
    assert marked_spans(MARKED, None) is marked_spans(EXPECTED.inputs, INTENTS) is None
    with pytest.raises(ValueError, match=r"`x\[1\]`: .* unbalanced"):
        marked_spans([MARKED[0], "to [Rome(city)"], INTENTS)


WORDS = st.text("ab É北😀(){}:,\"'[]", min_size=1, max_size=6).filter(lambda w: w == w.strip())


@settings(max_examples=100)
@given(
    st.lists(st.tuples(WORDS, st.sampled_from([None, "city", "时间"]), st.booleans()), max_size=5)
)
def test_any_words_survive_being_marked(pieces):
    marked, text, spans = "[x](first)", "x", [(0, 1, "first")]
    for words, name, as_json in pieces:
        escaped = words.replace("[", "\\[").replace("]", "\\]")
        if name:
            # An escaped bracket that is never closed would take the slot's own closing bracket.
            escaped += "\\]" * escaped.count("[")
            words += "]" * words.count("[")
            target = json.dumps({"entity": name}) if as_json else f"({name})"
            escaped = f"[{escaped}]{target}"
            spans.append((len(text) + 1, len(text) + 1 + len(words), name))
        marked, text = f"{marked} {escaped}", f"{text} {words}"
    assert marked_spans([marked], ["ask"]) == ([text], [spans])
