"""The wheel, in a fresh virtual environment."""

import json
import subprocess
import sys

import harness
import pytest
from harness import ADAPTERS, PATIENCE, ROOT, Cluster, answers

pytestmark = pytest.mark.skipif(not (ROOT / "build/python").exists(), reason="needs Python's headers")

# It has no NumPy, so its arrays are memoryviews.
USER = """
import json, pathlib, ssl, struct, sys, troupe

folder, prompt = pathlib.Path(sys.argv[1]), sys.argv[2]
data = (folder / "adapter_model.safetensors").read_bytes()
start = 8 + int.from_bytes(data[:8], "little")
arrays = {}
for key, at in json.loads(data[8:start]).items():
    if key != "__metadata__":
        halves = struct.iter_unpack("e", data[start:][slice(*at["data_offsets"])])
        arrays[key] = memoryview(b"".join(struct.pack("f", *half) for half in halves)).cast("f", at["shape"])
client = troupe.Client("nodes.yaml")
client.push("mine", arrays, json.loads((folder / "adapter_config.json").read_text()))
text = "".join(piece.text for piece in client.stream(prompt, model="mine", temperature=0, max_tokens=8))
mapped = {line.split(maxsplit=5)[-1].strip() for line in open("/proc/self/maps")}
print(json.dumps([text, str(troupe.PROGRAM), sorted(mapped)]))
"""


def test_the_wheel_alone_starts_a_cluster_pushes_and_streams(tmp_path, monkeypatch):
    def output_of(*command):
        result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=PATIENCE)
        assert (result.returncode, result.stderr) == (0, "")
        return result.stdout

    wheel = output_of(ROOT / "scripts/wheel", "--from", ROOT / "build", tmp_path).strip()
    venv = tmp_path / "mon env"
    python = venv / "bin/python"
    output_of(sys.executable, "-m", "venv", "--without-pip", venv)
    output_of(sys.executable, "-m", "pip", "--python", python, "install", "--no-index", "--quiet", wheel)

    monkeypatch.setattr(harness, "PROGRAM", venv / "bin/cluster")
    cluster = Cluster(tmp_path)
    case = answers()["r5"]["cases"][0]
    try:
        cluster.up()
        report = output_of(python, "-I", "-c", USER, ADAPTERS / "llama/r5", case["text"])
    finally:
        cluster.close()
    text, program, mapped = json.loads(report)
    assert text == case["completion"]
    assert output_of(program, "--version").startswith("Troupe")
    ours = [
        path for path in mapped if any(word in path for word in ["troupe", "caf", "capnp", "yaml", "fmt"])
    ]
    assert ours and all(path.startswith(str(venv)) for path in ours)
    assert any(path.endswith("/troupe-libssl.so.3") for path in ours)
