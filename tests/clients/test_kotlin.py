"""The Kotlin client on a JVM, against tensors that were recorded from LiteRT."""

import json
import shutil
from pathlib import Path

import pytest

from tests.clients.common import HERE, assert_results, manuals_code, requests, run
from tests.helpers import ROOT

pytestmark = pytest.mark.slow

#: The old org.json that Android's is compatible with, from Debian's libandroid-json-org-java.
JSON_LIBRARY = Path("/usr/share/java/json-android.jar")
# These programs run for seconds, so the JVM's best compiler would cost more than it saves.
BRIEF_RUN = ["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC"]


@pytest.fixture(scope="session")
def run_cases(built_once):
    if not (shutil.which("kotlinc") and JSON_LIBRARY.exists()):
        pytest.skip("install kotlinc and libandroid-json-org-java (docs/development.md)")

    def build(folder):
        (code,) = manuals_code("kotlin")
        imports, body = code.split("\n\n", 1)
        (folder / "Manual.kt").write_text(f"{imports}\nfun manual(context: Context) {{\n{body}}}")
        sources = [ROOT / "clients/kotlin/TextModel.kt", *HERE.glob("*.kt"), folder / "Manual.kt"]
        options = [f"-J{option}" for option in BRIEF_RUN] + ["-Werror", "-cp", JSON_LIBRARY]
        run("kotlinc", *options, *sources, "-include-runtime", "-d", folder / "cases.jar")

    libraries = f"{built_once('kotlin', build) / 'cases.jar'}:{JSON_LIBRARY}"

    def lines(*arguments):
        command = ["java", *BRIEF_RUN, "-Dfile.encoding=UTF-8", "-cp", libraries, "CasesKt"]
        return run(*command, *arguments).stdout.splitlines()

    return lines


def test_every_kind_of_file_gives_pythons_results_or_a_clear_error(run_cases, files, cases):
    assert_results(map(json.loads, run_cases(files)), cases)


def test_the_quickstarts_file_and_the_manuals_code(run_cases, real_files):
    cases = json.loads((real_files / "cases.json").read_text())
    lines = run_cases(real_files, "manual")
    assert_results(map(json.loads, lines[: len(cases)]), cases)
    assert requests()[0] in manuals_code("kotlin")[0]
    parse = cases[0]["expected"]
    slots = [f"{entity['label']}: {entity['value']}" for entity in parse["entities"]]
    assert slots and lines[len(cases) :] == [parse["label"], *slots]
