"""Projects of Rasa, Dialogflow and Snips, and the JSON of tutorials. All are model-written."""

import json
import struct
import warnings
import zipfile
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bert_blocks.reading import iter_inputs, read_examples

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

CASES = Path(__file__).parent / "cases"
NLU = (CASES / "rasa_nlu.yml").read_text(encoding="utf-8")


def rows(examples):
    """Each example as its text, its intent, and its slots' words and names."""
    return [
        (text, intent, *((text[a:b], name) for a, b, name in spans))
        for text, (intent, spans) in zip(examples.inputs, examples.targets, strict=True)
    ]


def read_with_unused(path, **options):
    """The examples, and the text of the one warning."""
    with pytest.warns(UserWarning, match="these parts are not used") as caught:
        examples = read_examples(path, **options)
    (warning,) = caught
    return examples, str(warning.message).partition("not used: ")[2]


@pytest.fixture(params=["folder", "zip", "zipped folder"])
def pack(request, tmp_path):
    def pack(files):
        texts = {name: x if isinstance(x, str) else json.dumps(x) for name, x in files.items()}
        if request.param == "folder":
            for name, text in texts.items():
                (tmp_path / "bot" / name).parent.mkdir(parents=True, exist_ok=True)
                (tmp_path / "bot" / name).write_text(text, encoding="utf-8")
            return tmp_path / "bot"
        top = "bot/" if request.param == "zipped folder" else ""
        with zipfile.ZipFile(tmp_path / "bot.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, text in texts.items():
                archive.writestr(top + name, text)
                archive.writestr(f"__MACOSX/{top}{name}", b"\0\5")
        return tmp_path / "bot.zip"

    return pack


# Rasa


def test_rasa_yaml():
    found = read_examples(CASES / "rasa_nlu.yml")
    assert rows(found) == [
        ("book a train to Oslo", "book", ("Oslo", "city")),
        ("a seat to NYC, please", "book", ("NYC", "city")),
        ("drop my booking", "cancel"),
    ]
    assert found.synonyms == {"NYC": "New York", "the Big Apple": "New York"}
    assert found.values == {"city": ["Lima", "São Paulo"]}
    assert list(iter_inputs(CASES / "rasa_nlu.yml")) == found.inputs


def test_rasas_other_forms(write):
    text = """
nlu:
- intent: no
  metadata: {mood: sour}
  examples:
  - text: |
      never
  - not now
- intent: faq/1.10
  examples: |
    - from [Oslo]{"entity": "city", "role": "from", "group": "1"} to [Rome](city:Roma)
    # - a comment
    forgot the dash
    -[two][{"entity": "count", "value": 2}, {"entity": "age"}] for Pizza[dienst](kind): # 1
- intent: empty
- lookup: cities
  examples: "- oslo\\n- Lima\\n"
- lookup: colours
  examples: |
    - red
- regex: zip
  examples: |
    - \\d[0-9](x
stories: []
"""
    found, unused = read_with_unused(write("nlu.yaml", text))
    assert rows(found) == [
        ("never", "no"),
        ("not now", "no"),
        ("from Oslo to Rome", "faq/1.10", ("Oslo", "city.from"), ("Rome", "city")),
        ("two for Pizzadienst: # 1", "faq/1.10", ("two", "count"), ("dienst", "kind")),
    ]
    assert found.values == {"city.from": ["oslo", "Lima"], "city": ["oslo", "Lima"]}
    assert found.synonyms == {"Rome": "Roma", "two": "2"}
    for part in ("stories", "metadata", "groups", "line 13", "further", "empty", "colours", "zip"):
        assert part in unused


def test_a_rasa_project_is_read_without_its_tests(pack):
    more = {"rasa_nlu_data": {"common_examples": [{"text": "hello", "intent": "greet"}]}}
    held_out = "nlu:\n- intent: leak\n  examples: |\n    - held out\n"
    path = pack(
        {
            "data/nlu.yml": NLU,
            "data/old/nlu.json": more,
            "data/prices.json": "[1, 2",
            "data/rules.yml": "version: '3.1'\nrules:\n- rule: greet\n",
            "domain.yml": "intents: [book]",
            "tests/test_nlu.yml": held_out,
            "train_test_split/test_data.yml": held_out,
            ".rasa/cache/nlu.yml": held_out,
        }
    )
    found, unused = read_with_unused(path)
    assert found.labels["intents"] == ["book", "cancel", "greet"]
    assert "rules" in unused and "domain.yml" in unused and "tests/test_nlu.yml" in unused


def test_a_projects_files_without_examples_cannot_stop_it(pack):
    files = {
        "nlu.yml": NLU,
        "answers.yml": 'responses:\n  utter_hi:\n  - text: "\\ud83d\\ude00"\n',
        "compose.yml": "image: !ENV name\n",
        "old.md": "## intent:greet\n- hi\n",
        "README.md": "# A bot\n",
    }
    found, unused = read_with_unused(pack(files))
    assert (len(found), unused) == (3, "responses; files ('compose.yml', 'old.md').")


def test_a_project_in_markdown_is_refused_as_such(pack):
    with pytest.raises((ValueError, IsADirectoryError), match="not Markdown"):
        read_examples(pack({"data/nlu.md": "## intent:greet\n- hi\n", "domain.yml": ""}))


def test_a_linked_folder_is_read_once(tmp_path):
    (tmp_path / "bot/data").mkdir(parents=True)
    (tmp_path / "common").mkdir()
    (tmp_path / "common/nlu.yml").write_text(NLU, encoding="utf-8")
    (tmp_path / "bot/data/common").symlink_to(tmp_path / "common")
    (tmp_path / "common/back").symlink_to(tmp_path / "bot/data")
    (tmp_path / "common/up").symlink_to(tmp_path)
    assert len(read_examples(tmp_path / "bot")) == 3


def test_rasa_reads_slots_in_backticks(write):
    path = write("a.yml", "nlu:\n- intent: ask\n  examples: |\n    - run `[init](command)`")
    assert rows(read_examples(path)) == [("run `init`", "ask", ("init", "command"))]


def test_a_project_serves_a_classifier_and_a_tagger(write):
    found, unused = read_with_unused(CASES / "rasa_nlu.yml", task="classification")
    assert (found.targets, found.values, found.synonyms) == (["book", "book", "cancel"], {}, {})
    assert "lists and synonyms" in unused
    found = read_examples(CASES / "rasa_nlu.yml", task="token_classification")
    assert found.targets == [[(16, 20, "city")], [(10, 13, "city")], []]
    path = write("a.yml", "nlu:\n- intent: greet\n  examples: |\n    - \\[hi](there)")
    assert read_examples(path).targets == ["greet"]
    assert rows(read_examples(path, task="intent_slots")) == [("[hi](there)", "greet")]


def test_rasa_json(write):
    assert rows(read_examples(CASES / "rasa_nlu.json")) == [
        ("book a train to Oslo", "book", ("Oslo", "city")),
        ("drop my booking", "cancel"),
    ]
    entity = {"start": 3, "end": 6, "entity": "city", "role": "to", "value": "New York"}
    data = {
        "common_examples": [{"text": "to NYC", "intent": "go", "entities": [entity]}],
        "entity_synonyms": [{"value": "Rome", "synonyms": ["Roma"]}],
        "lookup_tables": [
            {"name": "city", "elements": ["Lima"]},
            {"name": "x", "elements": "x.txt"},
        ],
        "regex_features": [{"name": "zip", "pattern": "[0-9]{5}"}],
    }
    found, unused = read_with_unused(write("a.json", json.dumps({"rasa_nlu_data": data})))
    assert rows(found) == [("to NYC", "go", ("NYC", "city.to"))]
    assert found.values == {"city.to": ["Lima"]}
    assert found.synonyms == {"NYC": "New York", "Roma": "Rome"}
    assert unused == "lists in other files ('x'); regexes ('zip')."

    data = {"common_examples": [{"text": "to NYC", "entities": [entity]}]}
    path = write("a.json", json.dumps({"rasa_nlu_data": data}))
    assert read_examples(path).targets == [[(3, 6, "city.to")]]
    data["common_examples"][0]["entities"].append({"start": 0, "end": 4, "entity": "x"})
    with pytest.raises(ValueError, match=r"example 1: .*overlapping"):
        read_examples(write("a.json", json.dumps({"rasa_nlu_data": data})))


def test_rasas_offsets_are_checked_against_its_values(write):
    def read(text):
        entity = {"start": 6, "end": 10, "entity": "city", "value": "Oslo"}
        examples = [{"text": text, "intent": "go", "entities": [entity]}]
        document = {"rasa_nlu_data": {"common_examples": examples}}
        return read_examples(write("a.json", json.dumps(document)))

    assert rows(read("😀 to Oslo")) == [
        ("😀 to Oslo", "go", ("Oslo", "city"))
    ]  # As browsers count.
    with pytest.raises(ValueError, match="'Oslo' at 6 to 10, but the text there is ' Osl'"):
        read("fly to Oslo")


LAUGHS = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (NLU.replace("[Oslo](city)", "[Oslo](city"), "line 5: .*unbalanced"),
        (NLU.replace("  examples: |\n    - drop", "\texamples: |\n    - drop"), "line 8: .*YAML"),
        (NLU.replace("- intent: cancel", "  intent: cancel"), "line 7: 'intent' occurs twice"),
        (NLU.replace("- intent: cancel", "- intnet: cancel"), "line 7: .*must start with intent"),
        (NLU.replace("examples: |", "examples: >"), "line 3: `>` joins"),
        (NLU.replace("examples: |", "examples:"), "line 6: .*`examples:` is followed by"),
        (NLU.replace("São", "São\x07"), "line 16: .*control characters"),
        ('nlu:\n- intent: "open\n', "line 3: .*from line 2"),
        ("nlu: hello", 'line 1: "nlu" is'),
        ("intents: [a]", "no `nlu` key"),
        ("nlu: &a [*a]", r"line 1: \*a refers"),
        (LAUGHS, r"line \d+: aliases repeat"),
        ("nlu: " + "[" * 200 + "]" * 200, "line 1: this is nested"),
        ("nlu: " + "[" * 100_000, "line 1: .*nest"),
        ("nlu:\n- !!python/object/apply:os.mkdir [made]", "line 2: the tag"),
    ],
    ids=range(15),
)
def test_bad_yaml_is_an_error_with_its_line(write, tmp_path, monkeypatch, text, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=message):
        read_examples(write("nlu.yml", text))
    assert not Path("made").exists()


def test_yaml_may_have_aliases(write):
    text = "nlu:\n- {intent: a, examples: &same [hi]}\n- {intent: b, examples: *same}"
    assert read_examples(write("a.yml", text)).inputs == ["hi", "hi"]


# Dialogflow


def phrase(*parts, **fields):
    return {"data": [{"text": x} if isinstance(x, str) else x for x in parts], **fields}


ES_AGENT = {
    "agent.json": {"language": "en", "supportedLanguages": ["es"]},
    "intents/book _ trip.json": {"name": "book / trip", "responses": [{"messages": []}]},
    "intents/book _ trip_usersays_en.json": [
        phrase("fly to ", {"text": "NYC ", "alias": "to", "meta": "@city"}, "now"),
        phrase({"text": "one", "meta": "@sys.ignore"}, " ", {"text": "May", "meta": "@sys.date"}),
        phrase({"text": "red", "alias": "colour", "meta": "@colour"}, " [a](b)"),
        phrase("fly to @city:to", isTemplate=True),
    ],
    "intents/book _ trip_usersays_es.json": [phrase("quiero volar")],
    "intents/a follow-up.json": {"name": "unsure", "fallbackIntent": True, "contexts": ["x"]},
    "intents/a follow-up_usersays_en.json": [phrase("sing")],
    "intents/fallback.json": {"name": "Default Fallback Intent", "fallbackIntent": True},
    "intents/fallback_usersays_en.json": [phrase("tell a joke")],
    "intents/welcome.json": {"name": "welcome"},
    "entities/city.json": {"name": "city"},
    "entities/city_entries_en.json": [
        {"value": "New York", "synonyms": ["New York", "NYC"]},
        {"value": "Orange", "synonyms": ["Orange"]},
        {"value": "@city:city centre", "synonyms": []},
    ],
    "entities/city_entries_es.json": [{"value": "New York", "synonyms": ["Nueva York"]}],
    "entities/colour.json": {"name": "colour"},
    "entities/colour_entries_en.json": [{"value": "amber", "synonyms": ["orange"]}],
    "entities/code.json": {"name": "code", "isRegexp": True},
    "entities/code_entries_en.json": [{"value": "[A-Z]+", "synonyms": ["[A-Z]+"]}],
}


def test_dialogflow_es(pack):
    path = pack(ES_AGENT)
    found, unused = read_with_unused(path)
    assert sorted(rows(found)) == [
        ("fly to NYC now", "book / trip", ("NYC", "to")),
        ("one May", "book / trip", ("May", "date")),
        ("red [a](b)", "book / trip", ("red", "colour")),
        ("sing", "Default Fallback Intent"),
        ("tell a joke", "Default Fallback Intent"),
    ]
    assert found.none_label == "Default Fallback Intent"
    assert found.values == {"to": ["New York", "NYC", "Orange"], "colour": ["amber", "orange"]}
    assert found.synonyms == {"NYC": "New York"}  # "orange" is a city too, so it must not be amber.
    for part in ("'es'", "responses", "templates", "welcome", "composite", "code", "orange"):
        assert part in unused
    assert list(iter_inputs(path, language="es")) == ["quiero volar"]
    assert len(list(iter_inputs(path, language="all"))) == 6
    with pytest.raises(ValueError, match=r"language 'fr'.*'en', 'es', 'all'"):
        read_examples(path, language="fr")


def test_dialogflow_cx(pack):
    parts = [{"text": "a "}, {"text": "big", "parameterId": "size"}, {"text": " one"}]
    agent = {
        "agent.json": {"defaultLanguageCode": "en"},
        "flows/Start/Start.json": {},
        "intents/order%2fnew/order%2fnew.json": {
            "name": "18ccc055",
            "displayName": "order/new",
            "parameters": [{"id": "size", "entityType": "@Sizes"}],
        },
        "intents/order%2fnew/trainingPhrases/en.json": {"trainingPhrases": [{"parts": parts}]},
        "intents/No/No.json": {"displayName": "Negative", "isFallback": True},
        "intents/No/trainingPhrases/en.json": {"trainingPhrases": [{"parts": [{"text": "sing"}]}]},
        "entityTypes/Sizes/Sizes.json": {"displayName": "Sizes", "kind": "KIND_MAP"},
        "entityTypes/Sizes/entities/en.json": {"entities": [{"value": "L", "synonyms": ["big"]}]},
    }
    found, unused = read_with_unused(pack(agent))
    assert rows(found) == [("sing", "Negative"), ("a big one", "order/new", ("big", "size"))]
    assert (found.values, found.synonyms) == ({"size": ["L", "big"]}, {"big": "L"})
    assert (found.none_label, unused) == ("Negative", "flows.")


def test_an_agent_from_before_languages(pack):
    intent = {"name": "greet", "userSays": [phrase("hi")]}
    found = read_examples(pack({"agent.json": {"language": "en"}, "intents/greet.json": intent}))
    assert (found.inputs, found.targets, found.none_label) == (["hi"], ["greet"], None)


def test_a_damaged_member_is_named_with_its_line(pack):
    with pytest.raises(ValueError, match=r"intents/welcome\.json, line 2: this is not valid JSON"):
        read_examples(pack(ES_AGENT | {"intents/welcome.json": '{\n"name" 1}'}))


def zipped(path, text, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        archive.writestr("agent.json", "{}")
        archive.writestr("intents/a_usersays_en.json", text)
    return path


def test_a_zip_that_expands_hugely_is_refused(tmp_path):
    path = zipped(tmp_path / "a.zip", " " * 5_000_000)
    with pytest.raises(ValueError, match="unzips to 5,000,002 bytes"):
        read_examples(path)
    path.write_bytes(path.read_bytes().replace(struct.pack("<I", 5_000_000), struct.pack("<I", 9)))
    with pytest.raises(ValueError, match="not a readable zip"):  # Its sizes now lie.
        read_examples(path)
    with pytest.raises(ValueError, match="compression is unusual"):
        read_examples(zipped(path, "[]", zipfile.ZIP_BZIP2))


def test_a_zip_with_any_damaged_byte_is_read_rightly_or_refused(tmp_path):
    path = zipped(tmp_path / "a.zip", json.dumps([phrase("hello")]))
    whole, refused = path.read_bytes(), 0
    for at in range(len(whole)):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :])
        try:
            assert read_examples(path).inputs == ["hello"]
        except ValueError as error:
            assert "a.zip" in str(error)
            refused += 1
    assert refused > 50


# Snips and tutorials


def test_snips(write):
    found = read_examples(CASES / "snips_dataset.json")
    assert found.targets == [("book_flight", [(7, 11, "city")]), ("get_weather", [])]
    data = [{"text": "light the "}, {"text": "hall", "entity": "room", "slot_name": "place"}]
    entries = [{"value": "lounge", "synonyms": ["den"]}]
    for uses_synonyms, synonyms in [(True, {"den": "lounge"}), (False, {})]:
        entities = {"room": {"data": entries, "use_synonyms": uses_synonyms}, "snips/number": {}}
        document = {"intents": {"on": {"utterances": [{"data": data}]}}, "entities": entities}
        found = read_examples(write("a.json", json.dumps(document)))
        assert rows(found) == [("light the hall", "on", ("hall", "place"))]
        assert (found.values, found.synonyms) == ({"place": ["lounge", *synonyms]}, synonyms)
    benchmark = {"On": [{"data": [data[0], {"text": "hall", "entity": "room"}]}]}
    found = read_examples(write("a.json", json.dumps(benchmark)))
    assert rows(found) == [("light the hall", "On", ("hall", "room"))]


def test_tags_and_patterns(write):
    found, unused = read_with_unused(CASES / "chatbot_intents.json")
    assert (found.task, found.targets) == ("classification", ["hours"] * 2 + ["parking"] * 2)
    assert (found.inputs[3], unused) == ("Is there a car park?", "fields ('responses').")
    intents = [
        {"tag": "go", "patterns": ["to [Rome](city)"]},
        {"tag": "stop", "pattern": ["halt"]},
        {"tag": "noanswer", "patterns": [""]},
    ]
    found, unused = read_with_unused(write("a.json", json.dumps(intents)))
    assert rows(found) == [("to Rome", "go", ("Rome", "city")), ("halt", "stop")]
    assert unused == "intents without examples ('noanswer')."


def replaced(value, places, new):
    """A copy with one nested value replaced. Each of `places` picks a member."""
    if not places or not value or not isinstance(value, dict | list):
        return new
    name = list(value if isinstance(value, dict) else range(len(value)))[places[0] % len(value)]
    copy = value.copy()
    copy[name] = replaced(value[name], places[1:], new)
    return copy


@settings(max_examples=150, suppress_health_check=list(HealthCheck))
@given(
    st.sampled_from(["rasa_nlu.json", "snips_dataset.json", "chatbot_intents.json", "agent"]),
    st.lists(st.integers(0, 20), min_size=1, max_size=7),
    st.sampled_from([None, True, 3, "", "x", "\ud83d", [], [None], [[]], {}, {"text": {}}]),
)
def test_a_value_of_the_wrong_kind_is_never_a_crash(tmp_path, name, places, new):
    if name == "agent":
        with zipfile.ZipFile(path := tmp_path / "a.zip", "w") as archive:
            for member, content in replaced(ES_AGENT, places, new).items():
                archive.writestr(member, json.dumps(content))
    else:
        document = replaced(json.loads((CASES / name).read_text()), places, new)
        (path := tmp_path / "a.json").write_text(json.dumps(document))
    try:
        with warnings.catch_warnings(action="ignore"):
            read_examples(path)
    except ValueError as error:
        assert path.name in str(error)


# Lists from a file of their own


def test_lists_from_a_table(write):
    lists = write(
        "lists.csv",
        'Slot,Value,Synonyms\ncity,New York,"NYC, the Big Apple"\ncity,Lima\n'
        'city,Washington,"Washington, D.C.|DC"\ncolour,red,\n',
    )
    found, unused = read_with_unused(CASES / "blank_spans.csv", lists=lists)
    assert found.synonyms == {
        "NYC": "New York",
        "the Big Apple": "New York",
        "Washington, D.C.": "Washington",
        "DC": "Washington",
    }
    assert set(found.values["city"]) == {"New York", "Lima", "Washington", *found.synonyms}
    assert unused == "lists that match no slot ('colour')."
    with pytest.raises(ValueError, match="needs the columns slot and value"):
        read_examples(CASES / "markup.csv", lists=write("lists.csv", "kind,value\ncity,Lima\n"))


def test_lists_from_a_project(write):
    words = write("a.conll", "to O\nRome B-city\n")
    found = read_examples(words, lists=CASES / "rasa_nlu.yml")
    assert (found.values, len(found.synonyms)) == ({"city": ["Lima", "São Paulo"]}, 2)
