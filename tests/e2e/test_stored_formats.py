"""A cluster starts on what each release stored. Never write the files of tests/data/stores again."""

import shutil

from harness import ROOT, check_answer, head, wait_for, worker
from http_tools import SHORT, get, post

STORES = ROOT / "tests/data/stores"


def test_format_1_is_migrated_at_start_and_serves(make_cluster):
    cluster = make_cluster()
    shutil.copytree(STORES / "format-1", cluster.state_dir / "store")
    cluster.up()
    check_answer(cluster.url, "twin", "r1")
    check_answer(cluster.url, "sql", "pickle")
    cluster.run("adapter rollback", "sql")
    check_answer(cluster.url, "sql", "r1")


def test_format_2_opens_whole(make_cluster):
    cluster = make_cluster(
        tenants={"ops": {"key": "ops", "admin": True}}, nodes=[head(), worker("a", http="127.0.0.1:0")]
    )
    shutil.copytree(STORES / "format-2", cluster.state_dir / "store")
    shutil.copytree(STORES / "format-2-usage", cluster.state_dir / "usage/a")
    cluster.up()

    def rows(path, *fields, under="data"):
        return [tuple(row[field] for field in fields) for row in get(cluster, path, key="ops").json()[under]]

    # The first row was in a front's file, and the second in the catalogue.
    usage = [("acme", adapter, "2026-12-31T11:00:00Z", 1, 1) for adapter in ("base", "sql")]
    fields = "tenant", "adapter", "hour", "prompt_tokens", "generated_tokens"
    wait_for(lambda: rows("/v1/usage?by=hour", *fields) == usage)
    assert rows("/v1/adapters/sql", "version", "traffic", "note", under="versions") == [
        (1, 0, ""),
        (2, 0.75, ""),
        (3, 0.25, "Zoë's try"),
    ]
    assert rows("/v1/adapters/staged", "version", "traffic", under="versions") == [(1, 0)]
    assert rows("/v1/audit", "action", "subject") == [
        ("stage", "staged"),
        ("traffic", "sql"),
        ("stage", "sql"),
        ("replace", "sql"),
        ("add", "sql"),
        ("add_tenant", "acme"),
    ]
    assert rows("/v1/tenants", "name", "adapters", "sources", "weight", "tokens_per_minute")[0] == (
        "acme",
        ["sql*"],
        ["hf://acme/*"],
        2,
        90000,
    )
    for version in (1, 2, 3):
        assert post(cluster, "/v1/completions", SHORT | {"model": f"sql@{version}"}, key="acme-key").ok
    assert [
        post(cluster, "/v1/adapters/sql/rollback", {}, key="ops").json()["version"] for _ in range(2)
    ] == [2, 1]
