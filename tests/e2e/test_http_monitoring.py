"""Metrics, the dashboard, logs, the OpenAPI document, health, and the page in a real browser."""

import functools
import http.server
import json
import re
import shutil
import subprocess
import threading

import openapi_spec_validator
import pytest
from harness import ADAPTERS, PATIENCE, ROOT, adapters, complete, wait_for
from http_tools import ENDLESS, case, frozen, get, metric, post, send
from playwright.sync_api import expect, sync_playwright

HOSTILE = '<img src=x onerror="document.title=1">\\'


@pytest.fixture(scope="module")
def cluster(start_module_cluster):
    registered = adapters("r5") | {HOSTILE: ADAPTERS / "llama/r16"}
    cluster = start_module_cluster(adapters=registered, adapter_dirs=[ADAPTERS / "llama"], log_format="json")
    for name in ("r5", "r5", HOSTILE):
        complete(cluster.url, name, case("r5")["prompt"])
    return cluster


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        # No name resolves, so the browser reaches nothing but the tests' own servers.
        flags = ["--no-proxy-server", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture
def page(browser):
    expect.set_options(timeout=1000 * PATIENCE)
    with browser.new_page() as page:
        page.set_default_timeout(1000 * PATIENCE)
        yield page


def test_metrics_count_what_happened(cluster):
    count = functools.partial(metric, cluster)
    assert count("vllm:time_to_first_token_seconds_count") == 3
    assert count("vllm:generation_tokens_total") == 24
    assert count("vllm:prefix_cache_hits_total") == 48
    assert count("troupe_adapter_tokens_total", adapter="r5", kind="generated") == 16
    assert count("troupe_adapter_requests_total", adapter=json.dumps(HOSTILE)[1:-1]) == 1
    assert [count("troupe_adapter_hits_total", level=level) for level in ("pool", "store")] == [1, 2]
    assert count("troupe_adapter_fetched_bytes_total") == cluster.nodes()["a"]["adapter_bytes_fetched"] > 0
    assert count("troupe_pool_bytes") == cluster.workers()[0]["pool"]["total_bytes"]


def test_the_gateways_gauges_follow_a_running_request(cluster):
    with post(cluster, "/v1/completions", ENDLESS | {"model": "r5", "n": 64}, stream=True):
        wait_for(lambda: metric(cluster, "vllm:lora_requests_info", running_lora_adapters="r5"))
        assert metric(cluster, "vllm:num_requests_running") > 0
        assert 0 < metric(cluster, "vllm:kv_cache_usage_perc") <= 1
    wait_for(lambda: metric(cluster, "vllm:num_requests_running") == 0)
    assert metric(cluster, "vllm:lora_requests_info", running_lora_adapters="", waiting_lora_adapters="")


def test_promtool_accepts_the_metrics(cluster):
    text = get(cluster, "/metrics").text
    # It frowns on the colon in vLLM's names, which gateways depend on, and must find nothing else.
    for metrics, findings in (
        (text, {"metric names should not contain ':'"}),
        (text.replace("vllm:", "vllm_"), set()),
    ):
        result = subprocess.run(
            ["promtool", "check", "metrics"], input=metrics, capture_output=True, text=True
        )
        assert {line.partition(" ")[2] for line in result.stderr.splitlines()} == findings
    assert result.returncode == 0


def test_the_dashboard_asks_valid_questions_about_metrics_that_exist(cluster, tmp_path):
    panels = json.loads((ROOT / "examples/grafana.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$__rate_interval", "1m") for panel in panels for target in panel["targets"]
    ]
    rules = tmp_path / "rules.json"
    records = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    rules.write_text(json.dumps({"groups": [{"name": "dashboard", "rules": records}]}))
    subprocess.run(["promtool", "check", "rules", rules], check=True)
    served = set(re.findall(r"^[\w:]+", get(cluster, "/metrics").text, re.MULTILINE))
    assert set(re.findall(r"(?:vllm:|troupe_)\w+", " ".join(queries))) <= served


def test_logs_are_json_with_request_ids_and_no_prompts(cluster):
    body = {"model": HOSTILE, "prompt": "my secret plans", "max_tokens": 2, "ignore_eos": True}
    post(cluster, "/v1/completions", body | {"prompt": "my secret plans" * 1000})
    reply = post(cluster, "/v1/completions", body, headers={"X-Request-Id": "trace-42"})
    assert (reply.headers["X-Request-Id"], reply.json()["id"]) == ("trace-42", "cmpl-trace-42")
    wait_for(lambda: "trace-42" in cluster.log)
    (line,) = [
        line for line in map(json.loads, cluster.log.splitlines()) if line.get("request_id") == "trace-42"
    ]
    assert (line["model"], line["status"], line["generated_tokens"]) == (HOSTILE, 200, 2)
    assert line["fingerprint"] == reply.json()["system_fingerprint"]
    assert "secret" not in cluster.log


def test_the_openapi_document_is_valid_and_lists_exactly_the_routes(cluster):
    document = get(cluster, "/openapi.json").json()
    openapi_spec_validator.validate(document)
    documented = {(method.upper(), path) for path, methods in document["paths"].items() for method in methods}
    sources = "".join(file.read_text() for file in (ROOT / "cluster/http/routes").glob("*.cpp"))
    assert documented == set(re.findall(r'\{"(GET|POST|DELETE)",\s+"([^"]+)"', sources))
    assert send(cluster, "HEAD", "/openapi.json").content == b""


def test_the_page_draws_the_cluster_and_streams_adapters_side_by_side(cluster, page):
    trouble, urls = [], []
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("console", lambda message: trouble.append(message.text))
    page.on("request", lambda request: urls.append(request.url))
    page.goto(cluster.url)
    expect(page.locator("#health")).to_have_text("serving")
    expect(page.locator(".node b")).to_have_text(["head", "a"])
    expect(page.locator(".node .bar .adapters").first).to_be_visible()
    expect(page.locator("#adapters .name")).to_have_text([HOSTILE, "r5"])
    expect(page.locator("#adapters .tag.pool")).to_have_count(2)

    prompt = case("r5")["text"]
    page.get_by_label("Prompt").fill(prompt)
    page.get_by_label("Form").select_option("text")
    page.get_by_label("Max tokens").fill("8")
    page.get_by_role("button", name="Run").click()
    expect(page.locator(".answer:not(.running) h3")).to_have_text(["base model", HOSTILE, "r5"])
    texts = page.locator(".answer .text").all_text_contents()
    assert texts[2] == case("r5")["completion"] and len(set(texts)) == 3

    page.get_by_label("Form").select_option("chat")
    page.get_by_label("Max tokens").fill("5000")
    page.get_by_role("button", name="Run").click()
    expect(page.locator(".answer .failed")).to_have_count(3)
    assert [each for each in trouble if "400" not in str(each)] == []
    assert page.title() == "Troupe" and all(url.startswith(cluster.url) for url in urls)


def test_the_page_shows_traffic_and_lets_an_admin_promote_and_roll_back(start_cluster, page):
    tenants = {"ops": {"key": "ops", "admin": True}, "acme": {"key": "acme"}}
    cluster = start_cluster(tenants=tenants, adapters={HOSTILE: ADAPTERS / "llama/r1"})
    cluster.run("adapter add", HOSTILE, ADAPTERS / "llama/r5", "--stage", "--note", HOSTILE)
    for key, tokens in [("acme", 3), ("acme", 4), ("acme", 10**6), ("ops", 1)]:
        post(cluster, "/v1/completions", ENDLESS | {"model": HOSTILE, "max_tokens": tokens}, key=key)

    def sign_in(key):
        page.goto(cluster.url)
        page.evaluate("sessionStorage.clear()")
        page.reload()
        page.get_by_label("API key").fill(key)
        page.get_by_role("button", name="Use key").click()
        page.locator("#adapters").get_by_role("button", name=HOSTILE).click()
        expect(page.locator("#version-rows tr")).to_have_count(2)

    def expect_live(version):
        expect(page.locator("#version-rows tr", has_text="100%")).to_contain_text(re.compile(f"^{version} "))
        assert json.loads(cluster.run("adapter list", "--json").stdout)[0]["version"] == version

    sign_in("acme")
    tokens_a_step, times = re.compile(r"^1\.\d$"), re.compile(r"s / .*s")
    cells = ["acme", "3", "7", tokens_a_step, "1", "0", "0", times, times]
    expect(page.locator("#traffic-tenants td")).to_have_text(cells)
    expect(page.get_by_role("button", name=re.compile("Promote|Roll back"))).to_have_count(0)

    sign_in("ops")
    expect(page.locator("#traffic-tenants .name")).to_have_text(["acme", "ops"])
    expect(page.locator("#traffic-adapters .name")).to_have_text([HOSTILE])
    expect(page.locator("#version-rows tr").first).to_contain_text(HOSTILE)
    page.get_by_role("button", name="Promote").click()
    expect_live(2)
    page.get_by_role("button", name="Roll back").click()
    expect_live(1)
    page.get_by_role("button", name="Roll back").click()
    expect(page.get_by_role("alert")).to_contain_text("no earlier version")
    assert page.title() == "Troupe"


def test_a_page_from_another_origin_changes_nothing(cluster, page, tmp_path):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as site:
        threading.Thread(target=site.serve_forever, daemon=True).start()
        page.goto(f"http://127.0.0.1:{site.server_port}")
        site.shutdown()
    # With no-cors a browser sends the request without asking the server first.
    script = "async ([url, body]) => { await fetch(url, {method: 'POST', mode: 'no-cors', body}); }"
    for path, body in [
        ("/v1/unload_lora_adapter", {"lora_name": "r5"}),
        ("/v1/adapters", {"name": "r5", "source": str(ADAPTERS / "llama/r1"), "replace": True}),
        ("/generate", {"inputs": "The", "parameters": {"adapter_id": "r1", "max_new_tokens": 1}}),
    ]:
        page.evaluate(script, [cluster.url + path, json.dumps(body)])
    assert metric(cluster, "troupe_http_requests_total", status=403) == 3
    listed = get(cluster, "/v1/adapters").json()["adapters"]
    assert [(each["name"], each["version"]) for each in listed] == [(HOSTILE, 1), ("r5", 1)]


def test_health_fails_while_no_worker_makes_progress(start_cluster, page):
    cluster = start_cluster(peer_timeout="3s", api_key="open-sesame")
    page.goto(cluster.url)
    page.get_by_label("API key").fill("open-sesame")
    page.get_by_role("button", name="Use key").click()
    expect(page.locator("#health")).to_have_text("serving")
    with frozen(cluster, "a"):
        wait_for(lambda: get(cluster, "/health").status_code == 503, "/health to fail")
        assert get(cluster, "/v2/health/ready").status_code == 503
        assert get(cluster, "/v2/health/live").status_code == 200
        assert "troupe_healthy 0" in get(cluster, "/metrics").text
        expect(page.locator("#health")).to_have_text("no worker makes progress")
    wait_for(lambda: get(cluster, "/health").status_code == 200, "/health to recover")
