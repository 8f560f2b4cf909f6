"""The manual's commands, links and figures, and the promises of its page on upgrading."""

import contextlib
import functools
import json
import os
import re
import shutil
import subprocess
from statistics import median

import pytest
from harness import (
    ADAPTERS,
    ENVIRONMENT,
    MODELS,
    PATIENCE,
    PROGRAM,
    ROOT,
    Cluster,
    check_answer,
    free_port,
    run,
)

DOCS = ROOT / "docs"
README = (ROOT / "README.md").read_text()
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
RELEASED = ROOT / "tests/data/releases/0.1"  # never to be edited


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


class Reader:
    """Types into a shell. The example model is the tiny Llama, and port 8000 a free one."""

    def __init__(self, folder):
        self.folder = folder
        self.address = f"127.0.0.1:{free_port()}"
        self.url = f"http://{self.address}"
        repository = folder / "hub/models--HuggingFaceTB--SmolLM2-135M-Instruct"
        shutil.copytree(MODELS / "llama", repository / "snapshots" / ("0" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("0" * 40)
        self.environment = ENVIRONMENT | {
            "HF_HUB_CACHE": str(folder / "hub"),
            "PATH": f"{PROGRAM.parent}:{os.environ['PATH']}",
            "no_proxy": "127.0.0.1",
        }

    def save(self, text):
        (self.folder / "nodes.yaml").write_text(text.replace("127.0.0.1:8000", self.address))

    def type(self, *scripts):
        result = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", "".join(scripts).replace("127.0.0.1:8000", self.address)],
            env=os.environ | self.environment,
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=3 * PATIENCE,
        )
        assert result.returncode == 0, result.stdout
        return result.stdout


@pytest.fixture
def reader(tmp_path):
    with contextlib.closing(Cluster(tmp_path)):
        yield Reader(tmp_path)


def test_the_tutorial_runs(reader):
    for name, folder in {"r1": "june/checkpoint-90", "r5": "june/checkpoint-100", "r16": "july"}.items():
        shutil.copytree(ADAPTERS / "llama" / name, reader.folder / "runs" / folder)
    reader.save(*blocks(DOCS / "tutorial.md", "yaml"))
    output = reader.type(*blocks(DOCS / "tutorial.md", "sh"))
    assert output.count("checkpoint-100") == 2
    first, second = re.findall(r'"system_fingerprint":"(\w{12})', output)
    assert f"sql has staged version 2 ({second})" in output
    old, new = map(int, re.findall(r'(\d+) "status":200,"tenant":"app","version":[12]', output))
    assert old + new == 52 and old > new > 1
    assert output.count(f"sql is at version 1 ({first})") == 2


def test_an_upgrade_runs_on_the_last_releases_file_and_store(reader):
    examples = {"pirate": "r5", "json": "r16", "emoji": "dora"}
    for name, adapter in examples.items():
        shutil.copytree(ADAPTERS / "llama" / adapter, reader.folder / "adapters" / name)
    old_store = ROOT / "tests/data/stores/format-1"
    shutil.copytree(old_store, reader.folder / ".troupe/store")
    reader.save((RELEASED / "nodes.yaml").read_text())
    before, after, back = blocks(DOCS / "upgrading.md", "sh")

    reader.type(before, after)
    for name, adapter in (examples | {"twin": "r1", "sql": "pickle"}).items():
        check_answer(reader.url, name, adapter)
    reader.type(back)
    # SQLite's header has the user_version, which is the store's format, at this place.
    assert (reader.folder / ".troupe/store/catalogue.sqlite").read_bytes()[60:64] == b"\0\0\0\1"


def test_each_key_of_the_last_release_is_read(reader):
    file = shutil.copy(RELEASED / "every_key.yaml", reader.folder)
    plan = run("plan", file, "--json", env=reader.environment | {"OPS_KEY": "three"}).stdout
    assert set(re.findall(r'"max_context": ?(\d+)', plan)) == {"512"}


def test_the_readmes_figures_are_the_benchmarks():
    rounds = json.loads((DOCS / "performance/cpu-135m.json").read_text())["rounds"]

    def figure(turn):
        return (
            f" {median(each['rates'][turn] for each in rounds):.0f} " if turn in rounds[0]["rates"] else " "
        )

    for system, label in {
        "Troupe": "Troupe",
        "llama.cpp": "llama.cpp",
        "PEFT": "PEFT",
        "vLLM": "vLLM's",
    }.items():
        cells = "|".join(figure(f"{system}, {case}") for case in ["adapters", "base", "prefill", "stream"])
        assert re.findall(rf"^\| {label}[^|]*\|(.*)\|$", README, re.MULTILINE) == [cells]

    speculation = (DOCS / "speculation.md").read_text().splitlines()
    for words, row in {"into a schema": "in a schema |", "a small edit": "a small edit |"}.items():
        (cells,) = [line.split("|") for line in speculation if row in line]
        assert f"{words} {float(cells[5].split()[0]):.1f} times" in " ".join(README.split())


def prose_of(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def test_each_link_leads_somewhere_and_the_readme_lists_each_page():
    broken = []
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose_of(page)):
            target = page.parent / name if name else page
            headings = (
                re.findall(r"^#+ (.*)", prose_of(target), re.MULTILINE) if target.is_file() and anchor else []
            )
            anchors = [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
            if not target.exists() or (anchor and anchor not in anchors):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in README] == []


@functools.cache
def help_of(*command):
    return run(*command, "--help").stdout


def subcommands_of(*command):
    return re.findall(r"^  (\w+)", help_of(*command).partition("\nCommands:")[2], re.MULTILINE)


def test_each_command_and_flag_in_the_manual_exists():
    unknown = []
    for page in PAGES:
        for line in re.findall(r"(?:^|`)cluster +([^`#|\n]*)", page.read_text(), re.MULTILINE):
            words, command = line.split(), []
            while words and words[0] in subcommands_of(*command):
                command.append(words.pop(0))
            flags = set(re.findall(r"(?<![\w-])--[\w-]+", line)) - {"--help"}
            misspelt = words and words[0].isalpha() and subcommands_of(*command)
            if misspelt or any(flag not in help_of(*command) for flag in flags):
                unknown.append(f"{page.name}: cluster {line}")
    assert unknown == []
