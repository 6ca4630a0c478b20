"""Files as people write and save them outside English-speaking countries. All is model-written."""

import gzip
import io
import json
import warnings

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bert_blocks import read_examples
from bert_blocks.reading import iter_inputs
from keras_bert_blocks import plot_confusion_matrix, plot_history, pretraining_dataset
from tests.helpers import tiny_model

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

#: Each code page that Excel saves CSV in, with requests in one of its languages.
REQUESTS = {
    "gbk": ["我的快递到哪里了？", "请把钱退给我。", "快递员什么时候来？"],
    "cp950": ["我的包裹到哪裡了？", "請把錢退給我。", "快遞員什麼時候來？"],
    "cp932": ["荷物はどこですか？", "①返金してください。", "配達はいつ来ますか？"],
    "cp949": ["제 택배는 어디에 있나요?", "환불해 주세요.", "기사님은 언제 오시나요?"],
    "cp874": ["พัสดุของฉันอยู่ที่ไหน", "ขอเงินคืนด้วยค่ะ", "คนส่งของจะมาเมื่อไหร่"],
    "cp1250": ["Gdzie są moje paczki?", "Proszę o zwrot pieniędzy.", "Kiedy przyjdzie wiadomość?"],
    "cp1251": ["Где моя посылка?", "Верните мне деньги.", "Когда приедет курьер?"],
    "cp1252": ["Où est mon colis ?", "Je veux être remboursé.", "Le livreur n’est pas passé."],
    "cp1253": ["Πού είναι το δέμα μου;", "Θέλω τα χρήματά μου πίσω.", "Άργησε πολύ ο διανομέας."],
    "cp1254": ["Kargom şu an nerede?", "Paramı geri istiyorum.", "İade için ne yapacağım?"],
    "cp1255": ["איפה החבילה שלי?", "אני רוצה החזר כספי.", "מתי השליח יגיע?"],
    "cp1256": ["أين الطرد الخاص بي؟", "أريد استرداد أموالي.", "متى سيصل المندوب؟"],
    "cp1257": [
        "Kur yra mano siuntinys?",
        "Prašau grąžinti pinigus.",
        "Kurjeris vėl vėluoja į namus.",
    ],
    "mac_roman": ["Où est mon colis ?", "Je veux être remboursé.", "Le livreur n’est pas passé."],
}


@pytest.mark.parametrize("copies", [1, 1000])
@pytest.mark.parametrize("encoding", REQUESTS)
def test_a_csv_as_excel_saves_it(write, encoding, copies):
    texts = REQUESTS[encoding] * copies
    rows = "".join(f"{text},{number % 2}\r\n" for number, text in enumerate(texts))
    path = write("a.csv", f"text,label\r\n{rows}".encode(encoding))
    with pytest.warns(UserWarning, match="is not UTF-8"):
        assert read_examples(path).inputs == list(iter_inputs(path)) == texts


@pytest.mark.parametrize("gap", [0, 400], ids=["together", "scattered"])
@pytest.mark.parametrize("encoding", REQUESTS)
def test_a_csv_that_is_mostly_ascii(write, encoding, gap):
    english = [f"Where is my order number {number}?" for number in range(1000)]
    texts = english + [text for own in REQUESTS[encoding] * 3 for text in (own, *english[:gap])]
    path = write("a.csv", "\r\n".join(["text", *texts]).encode(encoding))
    with pytest.warns(UserWarning, match="is not UTF-8"):
        assert list(iter_inputs(path)) == texts


@pytest.mark.parametrize("rows", [0, 20, 1000])
def test_english_with_one_windows_apostrophe(write, rows):
    english = [f"Where is my order number {number}?" for number in range(rows)]
    curly = "I don’t know where my parcel is and nobody on the phone could tell me anything at all."
    texts = [*english, curly, *english]
    with pytest.warns(UserWarning, match="is not UTF-8"):
        assert list(iter_inputs(write("a.txt", "\r\n".join(texts).encode("cp1252")))) == texts


@pytest.mark.parametrize("text", ["a ~{abcd~} b", '<meta charset="koi8-r"> é', "\ufffd"])
def test_utf8_that_resembles_another_encoding_stays_utf8(write, text):
    assert read_examples(write("a.txt", text)).inputs == [text]


#: The start of a file in each text format, and the lines of one example.
LAYOUTS = {
    "a.csv": ("text,label\r\n", '"{}\nagain",x\r\n'),
    "a.tsv": ("text\tlabel\n", "{}\tx\n"),
    "a.txt": ("", "{}\r"),
    "a.train": ("", "__label__x {}\n"),
    "a.jsonl": ("", '{{"text": "{}"}}\n'),
    "a.json": ("[\n", '{{"text": "{}"}},\n'),
    "a.conll": ("", "{}\tB-X\n\n"),
    "a.conllu": ("", "1\t{}\t_\tX\t_\t_\t0\t_\t_\t_\n\n"),
}
#: A Windows apostrophe, a character that was cut short, and an emoji's UTF-16 halves.
DAMAGE = [b"It\x92s", "明天".encode()[:-1], b"\xed\xa0\xbd\xed\xb8\x80"]


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", LAYOUTS)
def test_damaged_utf8_is_refused_at_its_line(write, name, damage):
    header, example = LAYOUTS[name]
    for word in ("remboursé", "快递"):
        before = header + example.format(word) * 20
        damaged = example.format("@").encode().replace(b"@", damage)
        path = write(name, before.encode() + damaged + example.format(word).encode())
        with pytest.raises(ValueError, match=f"line {len(before.splitlines()) + 1}: .*utf-8"):
            read_examples(path)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(list(REQUESTS)), st.integers(0, 11), st.integers(0, 9), st.integers(128, 255)
)
def test_a_stray_byte_anywhere_is_refused_at_its_line(write, language, row, place, byte):
    lines = [text.encode() for text in REQUESTS[language] * 4]
    lines[row] = lines[row][:place] + bytes([byte]) + lines[row][place:]
    with pytest.raises(ValueError, match=f"line {row + 1}: "):
        read_examples(write("a.txt", b"\n".join(lines)))


def test_damage_is_found_after_much_ascii(write):
    content = b"text\n" + b"plain text\n" * 30_000 + "déjà vu\n".encode() + DAMAGE[0]
    with pytest.raises(ValueError, match="line 30003: "):
        read_examples(write("a.csv", content))


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
def test_a_damaged_corpus_is_refused_at_its_line(write, pack):
    path = write("a.txt", pack("Où est mon colis ?\n".encode() * 41 + DAMAGE[0]))
    with pytest.raises(ValueError, match="line 42: "):
        pretraining_dataset(path, tiny_model("pretraining", num_layers=1))


@pytest.mark.parametrize("mark", "，、；｜､﹐،؛፣")
def test_labels_are_split_at_each_scripts_marks(write, mark):
    path = write("a.csv", f"text,label\n快但是贵,物流{mark}价格\n很便宜,价格\n")
    assert read_examples(path, task="multi_label").targets == [["物流", "价格"], ["价格"]]
    with pytest.raises(ValueError, match=r"line 2: .*one label or several"):
        read_examples(path)


@pytest.mark.parametrize(
    "header",
    [
        "序号,评论内容,标签",
        "編號,文本,意圖",
        "番号,テキスト,ラベル",
        "번호,문장,의도",
        "№,Текст,Категория",
        "Número,Pregunta,Intención",
        "numero,TEXTO,rotulo",
        "Nr,Satz,Kategorie",
        "id,Texte,Étiquette",
        "Lp,Treść,Etykieta",
        "id,METİN,SINIF",
        "STT,Văn bản,Nhãn",
        "رقم,النص,التصنيف",
        "id,वाक्य,लेबल",
        "id,ΚΕΙΜΕΝΟ,Κατηγορία",
        "ลำดับ,ข้อความ,หมวดหมู่",
    ],
)
def test_usual_column_names(write, header):
    examples = read_examples(write("a.csv", f"{header},other\n1,a,x,p\n2,b,y,q\n"))
    assert (examples.inputs, examples.targets) == (["a", "b"], ["x", "y"])


@pytest.mark.parametrize(
    ("record", "task", "x", "y"),
    [
        ({"句子１": "a", "句子２": "b", "相似度": 0.5}, "regression", ("a", "b"), 0.5),
        ({"Hipótesis": "b", "Premisa": "a", "Etiqueta": "x"}, "classification", ("a", "b"), "x"),
        (
            {"文本": "ab", "意图": "x", "实体": [[0, 1, "P"]]},
            "intent_slots",
            "ab",
            ("x", [(0, 1, "P")]),
        ),
        (
            {"问题": "q", "上下文": "ab", "答案": "b", "answer_start": 1},
            "question_answering",
            ("q", "ab"),
            [{"text": "b", "start": 1}],
        ),
    ],
)
def test_translated_names_show_the_task(write, record, task, x, y):
    examples = read_examples(write("a.jsonl", [record]))
    assert (examples.task, examples.inputs, examples.targets) == (task, [x], [y])


def test_a_name_and_its_translation_are_two_columns(write):
    path = write("a.csv", "文本,text,label,标签\n你好,hello,1,问候\n")
    examples = read_examples(path)
    assert (examples.inputs, examples.targets) == (["hello"], ["1"])
    examples = read_examples(path, text="文本", label="标签")
    assert (examples.inputs, examples.targets) == (["你好"], ["问候"])
    with pytest.raises(ValueError, match="cannot tell which column holds the labels"):
        read_examples(write("b.csv", "文本,类别,分类\n你好,a,b\n"))


@pytest.mark.parametrize(
    "header",
    [
        "text,category,标签",
        "review,label,文本",
        "title,label,内容",
        "text,label,问题",
        "text,label,Kontext",
        "text,intent,实体",
        "text,sentiment,Thema",
    ],
)
def test_a_translation_never_displaces_an_english_name(write, header):
    path = write("a.csv", f"{header}\na,x,p\nb,y,q\n")
    examples = read_examples(path)
    assert (examples.inputs, examples.targets) == (["a", "b"], ["x", "y"])
    assert list(iter_inputs(path)) == ["a", "b"]


def test_a_first_word_that_is_a_usual_name_makes_no_header(write):
    assert read_examples(write("a.txt", "问题\tO\n北京\tB-LOC\n")).inputs == [["问题", "北京"]]


@pytest.mark.parametrize("name", ["a.dev", "names.conll.dev", "a.val", "eng.testa", "a.DEV"])
def test_the_suffix_of_a_split(write, name):
    assert read_examples(write(name, "Ann\tB-PER\nsings\tO\n")).targets == [["B-PER", "O"]]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.jsonl.dev", [{"text": "a, b"}]), ("a.json.train", json.dumps({"text": ["a, b"]}))],
)
def test_a_split_has_the_format_of_the_suffix_before_it(write, name, content):
    assert read_examples(write(name, content)).inputs == ["a, b"]


@pytest.fixture
def install_font(tmp_path, monkeypatch):
    """Makes a font of squares for some characters the only one on the machine."""
    from fontTools.fontBuilder import FontBuilder
    from fontTools.pens.ttGlyphPen import TTGlyphPen
    from matplotlib import font_manager

    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: list(map(str, tmp_path.iterdir())))
    monkeypatch.setattr(font_manager.fontManager, "ttflist", [*font_manager.fontManager.ttflist])

    def install(family, characters):
        pen = TTGlyphPen(None)
        pen.moveTo((0, 0))
        for corner in [(0, 800), (800, 800), (800, 0)]:
            pen.lineTo(corner)
        pen.closePath()
        glyphs = dict.fromkeys([".notdef", "square"], pen.glyph())
        font = FontBuilder(1000)
        font.setupGlyphOrder(list(glyphs))
        font.setupCharacterMap(dict.fromkeys(map(ord, characters), "square"))
        font.setupGlyf(glyphs)
        font.setupHorizontalMetrics(dict.fromkeys(glyphs, (1000, 0)))
        font.setupHorizontalHeader(ascent=800, descent=-200)
        font.setupNameTable({"familyName": family, "styleName": "Regular"})
        font.setupOS2()
        font.setupPost()
        font.save(tmp_path / f"{family}.ttf")

    return install


def test_charts_draw_labels_in_any_installed_font(install_font, tmp_path):
    install_font("Chinese Squares", "好差评")
    install_font("Korean Squares", "환불")
    (tmp_path / "damaged.ttf").write_text("no font")
    with warnings.catch_warnings(action="error", category=UserWarning):  # As for a missing glyph.
        plot_confusion_matrix([[1, 0], [0, 1]], ["好评 good", "환불"]).savefig(io.BytesIO())
        plot_history({"差评": [1, 2]}).savefig(io.BytesIO())
    with pytest.warns(UserWarning, match="No installed font can draw 'ดี'"):
        plot_confusion_matrix([[1]], ["ดี"])
