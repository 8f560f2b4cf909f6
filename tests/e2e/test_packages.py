"""The bundle and the .deb, made from the build folder."""

import shutil
import subprocess

import harness
import pytest
from harness import ADAPTERS, PATIENCE, ROOT, Cluster, check_answer

pytestmark = pytest.mark.skipif(not shutil.which("dpkg-shlibdeps"), reason="needs Debian's tools")


def output_of(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (result.returncode, result.stderr) == (0, "")  # a missing licence is a warning
    return result.stdout


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bundle") / "mes données 模型"
    folder.mkdir()
    archive = folder / "troupe.tar.gz"
    output_of(ROOT / "scripts/bundle", "--from", ROOT / "build", archive)
    assert archive.stat().st_size < 48 << 20
    output_of("tar", "-xf", archive, "-C", folder)
    return folder / "troupe"


def test_the_bundle_serves_from_paths_with_spaces_and_accents(bundle, monkeypatch):
    monkeypatch.setattr(harness, "PROGRAM", bundle / "bin/cluster")
    folder = bundle.parent
    for name in ["r5", "r16"]:
        shutil.copytree(ADAPTERS / "llama" / name, folder / f"réglé {name}")
    cluster = Cluster(folder, state_dir="état 1", adapters={"é 5": "réglé r5", "r16": "réglé r16"})
    try:
        check_answer(cluster.up().url, "é 5", "r5")
        check_answer(cluster.url, "r16")
        with open(f"/proc/{cluster.nodes()['a']['pid']}/maps") as maps:
            outside = {line.split("/")[-1] for line in maps if ".so" in line and str(bundle) not in line}
        assert not [name for name in outside if name.startswith(("libuc", "libssl", "libstdc", "libcaf"))]
    finally:
        cluster.close()


def test_each_library_of_the_bundle_has_its_licence(bundle):
    licences = bundle / "share/doc/troupe/licences"
    rows = [line.split("\t") for line in (licences / "INDEX").read_text().splitlines() if "\t" in line]
    assert all((licences / row[0]).stat().st_size > 0 for row in rows)
    carried = {file.name for file in bundle.glob("lib/*.so*")} - {"libtroupe_cuda.so"}
    assert carried and carried <= {name for row in rows for name in row[2].split()}


def test_bash_completes_commands_and_flags(bundle):
    def offered(*words):
        script = """source "$1"; COMP_WORDS=("${@:2}"); COMP_CWORD=$(($# - 2))
                    _troupe_cluster "$2"; echo "${COMPREPLY[@]}" """
        completion = bundle / "share/bash-completion/completions/cluster"
        return output_of("bash", "-c", script, "bash", completion, bundle / "bin/cluster", *words).split()

    assert offered("d") == ["down", "drain", "doctor"]
    assert "internal" not in offered("")
    assert offered("adapter", "r") == ["rollback", "remove"]
    assert offered("adapter", "add", "nodes.yaml", "--r") == ["--replace"]
    assert offered("up", "") == []  # so Bash offers files


def test_the_deb_has_the_server_and_the_client_and_needs_nothing_of_nvidia(tmp_path):
    package = tmp_path / "troupe.deb"
    output_of(ROOT / "scripts/deb", "--from", ROOT / "build", package)
    depends = output_of("dpkg-deb", "--field", package, "Depends")
    assert "libucx0" in depends and "cublas" not in depends
    output_of("dpkg-deb", "--extract", package, tmp_path)
    version = output_of("dpkg-deb", "--field", package, "Version")
    assert output_of(tmp_path / "usr/bin/cluster", "--version") == f"Troupe {version}"
    for file in ["lib/systemd/system/troupe.service", "usr/lib/cmake/Troupe/TroupeConfig.cmake"]:
        assert (tmp_path / file).exists()


def test_the_program_has_no_unoptimised_copy_of_a_template():
    """The linker would use it everywhere, which doubles a front's time for a token."""
    assert "std::forward<" not in output_of("nm", "--demangle", ROOT / "build/bin/cluster")
