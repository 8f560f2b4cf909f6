"""The installed C++ library, as another project uses it."""

import hashlib
import subprocess

from harness import PATIENCE, ROOT, adapters, answers, complete


def output_of(*command):
    result = subprocess.run(command, capture_output=True, timeout=5 * PATIENCE)
    assert result.returncode == 0, (result.stdout + result.stderr).decode(errors="replace")
    return result.stdout.decode()


def test_the_examples_are_still_those_of_release_0_1():
    """So the next test shows that 0.1's programs work. Before you change one, keep a copy for that test."""
    names = ["CMakeLists.txt", "plain.cpp", "with_caf.cpp"]
    source = b"".join((ROOT / "examples/client" / name).read_bytes() for name in names)
    assert hashlib.sha256(source).hexdigest().startswith("07b4eb4522fdcbd130c63397")


def test_both_examples_build_against_the_installed_library_and_answer(start_cluster, tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    output_of("cmake", "--install", ROOT / "build", "--component", "client", "--prefix", prefix)
    output_of(
        "cmake", "-GNinja", "-S", ROOT / "examples/client", "-B", build, f"-DCMAKE_PREFIX_PATH={prefix}"
    )
    output_of("cmake", "--build", build)

    cluster = start_cluster(adapters=adapters("r5", "r16"))
    prompt = answers()["base"]["cases"][0]["text"]
    models = ["base", "r5", "r16"]
    # The reference answers are short; beyond them, a near tie may fall either way.
    count = len(answers()["base"]["cases"][0]["tokens"])
    texts = {name: complete(cluster.url, name, prompt, max_tokens=count)["text"] for name in models}
    assert len(set(texts.values())) == len(models)

    for command in (
        [build / "plain", cluster.file, prompt],
        [build / "with_caf", cluster.file, prompt, *models],
    ):
        printed = output_of(*command)
        for name, text in texts.items():
            assert f"{name}: {text.rstrip(chr(0xFFFD))}" in printed
