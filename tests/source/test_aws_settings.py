"""Where S3's keys and addresses come from. Each issuer of keys is a mock on loopback."""

import json
import time
from datetime import UTC, datetime
from urllib.parse import parse_qsl

import pytest
from fetching import PROGRAM, Fetcher
from mock_s3 import MockS3, signer_of
from mock_server import serving

ROLE = "arn:aws:iam::111122223333:role/tunes"


class Issuer:
    """Plays STS, a container's agent and an instance's. It issues issued-1, issued-2 and so on."""

    def __init__(self, s3):
        self.s3 = s3
        self.lifetime = 3600
        self.proofs = []  # what each caller showed
        self.refuses = False

    def issue(self, proof):
        self.proofs.append(proof)
        number = len(self.proofs)
        key, secret, token = f"issued-{number}", f"secret/{number}+", f"token+{number}=="
        self.s3.secrets[key] = secret, token
        self.expiry = int(time.time() + self.lifetime)
        expiration = datetime.fromtimestamp(self.expiry, UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        return {"AccessKeyId": key, "SecretAccessKey": secret, "Token": token, "Expiration": expiration}

    def answer(self, exchange):
        body = exchange.rfile.read(int(exchange.headers.get("Content-Length", 0)))
        session = exchange.headers["x-aws-ec2-metadata-token"]
        if self.refuses:
            return exchange.reply(403, b"<Error><Code>AccessDenied</Code></Error>")
        match exchange.command, exchange.path:
            case "POST", "/":
                proof = dict(parse_qsl(body.decode())) | {"by": signer_of(exchange, body, self.s3.secrets)}
                keys = self.issue(proof)
                keys["SessionToken"] = keys.pop("Token")
                exchange.reply(200, "".join(f"<{tag}>{text}</{tag}>" for tag, text in keys.items()).encode())
            case "GET", "/v1/credentials":
                exchange.reply(200, json.dumps(self.issue(exchange.headers["Authorization"])).encode())
            case "PUT", "/latest/api/token":
                exchange.reply(200, b"session")
            case "GET", "/latest/meta-data/iam/security-credentials/" if session:
                exchange.reply(200, b"tunes\n")
            case "GET", "/latest/meta-data/iam/security-credentials/tunes" if session:
                exchange.reply(200, json.dumps(self.issue(session)).encode())
            case _:
                exchange.reply(401)


@pytest.fixture
def s3():
    with MockS3() as s3:
        yield s3


@pytest.fixture
def issuer(s3):
    issuer = Issuer(s3)
    with serving(issuer.answer) as issuer.url:
        yield issuer


@pytest.fixture
def fetch(s3, issuer, tmp_path):
    (tmp_path / "token").write_text("first\n")
    return Fetcher(tmp_path, AWS_ENDPOINT_URL_S3=s3.url, AWS_ENDPOINT_URL_STS=issuer.url)


def write_config(fetch, text):
    (fetch.home / ".aws").mkdir(exist_ok=True)
    (fetch.home / ".aws/config").write_text(text)


def look(fetch, **environment):
    with fetch.bucket("s3://tunes", **environment) as call:
        return call("exists", "a")


def as_on_eks(way, issuer):
    if way == "web identity":
        return {"AWS_WEB_IDENTITY_TOKEN_FILE": "token", "AWS_ROLE_ARN": ROLE}
    return {
        "AWS_CONTAINER_CREDENTIALS_FULL_URI": issuer.url + "/v1/credentials",
        "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE": "token",
    }


@pytest.mark.parametrize("way", ["web identity", "container"])
def test_temporary_keys_are_renewed_before_they_expire_with_the_newest_token(s3, issuer, fetch, way):
    issuer.lifetime = 3
    with fetch.bucket("s3://tunes", **as_on_eks(way, issuer)) as call:
        assert call("exists", "a") == "no"
        (fetch.home / "token").write_text("second")
        issuer.lifetime = 3600
        time.sleep(max(0, issuer.expiry - 0.5 - time.time()))
        assert [call("exists", "a") for _ in range(3)] == ["no"] * 3
    assert s3.signers == ["issued-1"] + ["issued-2"] * 3
    if way == "container":
        assert issuer.proofs == ["first", "second"]
    else:
        shown = [(proof["Action"], proof["RoleArn"], proof["WebIdentityToken"]) for proof in issuer.proofs]
        assert shown == [("AssumeRoleWithWebIdentity", ROLE, token) for token in ("first", "second")]


def test_a_refusing_issuer_never_leads_to_unsigned_requests(s3, issuer, fetch):
    issuer.lifetime = 2
    with fetch.bucket("s3://tunes", **as_on_eks("web identity", issuer)) as call:
        assert call("exists", "a") == "no"
        issuer.refuses = True
        time.sleep(max(0, issuer.expiry + 0.1 - time.time()))
        assert "refuses to give AWS credentials (403 AccessDenied)" in call("exists", "a")
        issuer.refuses = False
        assert call("exists", "a") == "no"
    assert len(s3.requests) == 2
    assert "AWS_ROLE_ARN" in look(fetch, AWS_WEB_IDENTITY_TOKEN_FILE="token")
    assert "no token" in look(fetch, AWS_WEB_IDENTITY_TOKEN_FILE="absent", AWS_ROLE_ARN=ROLE)


def test_roles_are_assumed_along_a_chain_of_profiles(s3, issuer, fetch):
    write_config(
        fetch,
        f"""[default]
role_arn = {ROLE}
external_id = a+b
source_profile = middle
[profile middle]
role_arn = {ROLE}-middle
source_profile = keys
[profile keys]
aws_access_key_id = mock-key
aws_secret_access_key = mock/secret+1
[profile circle]
role_arn = {ROLE}
source_profile = circle
[profile program]
credential_process = touch ran
""",
    )
    assert look(fetch) == "no" and s3.signers == ["issued-2"]
    shown = [(proof["RoleArn"], proof["by"], proof.get("ExternalId")) for proof in issuer.proofs]
    assert shown == [(ROLE + "-middle", "mock-key", None), (ROLE, "issued-1", "a+b")]
    assert "in a circle" in look(fetch, AWS_PROFILE="circle")
    assert "uses credential_process" in look(fetch, AWS_PROFILE="program")
    assert not (fetch.home / "ran").exists()


def test_an_instance_is_asked_at_the_address_that_is_named(s3, issuer, fetch):
    named = {"AWS_EC2_METADATA_SERVICE_ENDPOINT": issuer.url + "/"}
    assert look(fetch, **named, AWS_EC2_METADATA_DISABLED="true").startswith("forbidden")
    assert look(fetch, **named, **s3.environment) == "no"
    assert look(fetch, **named) == "no"
    assert s3.signers == ["mock-key", "issued-1"]


def test_the_program_knows_no_metadata_address():
    program = PROGRAM.read_bytes()
    assert not [part for part in (b"169.254.", b"fd00:ec2", b"metadata.google") if part in program]


def test_a_services_section_and_virtual_addressing_reach_the_server(s3, tmp_path):
    fetch = Fetcher(tmp_path)
    write_config(
        fetch,
        f"""[default]
aws_access_key_id = mock-key
aws_secret_access_key = mock/secret+1
services = minio
s3 =
  addressing_style = virtual
[services minio]
s3 =
  endpoint_url = http://localhost:{s3.server.server_port}
""",
    )
    # First with nothing sent, so that a fault here sends nothing to Amazon.
    assert fetch.run(0, "urls", "tunes").startswith(f"http://tunes.localhost:{s3.server.server_port} ")
    assert look(fetch) == "no" and s3.requests == [("HEAD", "tunes/a")]


@pytest.mark.parametrize(
    ("config", "bucket", "url"),
    [
        ("", "b", "https://b.s3.us-east-1.amazonaws.com"),
        ("region=cn-north-1", "b", "https://b.s3.cn-north-1.amazonaws.com.cn"),
        ("", "a.b", "https://s3.us-east-1.amazonaws.com/a.b"),
        (
            "s3 =\r\n\taddressing_style = Path\r\nregion: eu-west-1",
            "b",
            "https://s3.eu-west-1.amazonaws.com/b",
        ),
        ("use_fips_endpoint = True", "b", "https://b.s3-fips.us-east-1.amazonaws.com"),
        ("endpoint_url = https://s.test/", "b", "https://s.test/b"),
        ("endpoint_url = https://s.test\ns3=\n  addressing_style=virtual", "b", "https://b.s.test"),
        ("endpoint_url = http://127.0.0.1:9\ns3=\n  addressing_style=virtual", "b", "http://127.0.0.1:9/b"),
        (
            "endpoint_url = https://all.test\nservices = x\n[services x]\nsts =\n endpoint_url = https://sts.test",
            "b",
            "https://all.test/b https://sts.test",
        ),
        (
            "endpoint_url = https://s.test\nignore_configured_endpoint_urls = true",
            "b",
            "https://b.s3.us-east-1.amazonaws.com https://sts.us-east-1.amazonaws.com",
        ),
    ],
)
def test_addresses_follow_the_profile(tmp_path, config, bucket, url):
    fetch = Fetcher(tmp_path)
    write_config(fetch, f"[default]\n{config}\n")
    assert (fetch.run(0, "urls", bucket) + " ").startswith(url + " ")


@pytest.mark.parametrize(
    ("config", "cause"),
    [("services = absent", "[services absent]"), ("s3 =\n addressing_style = host", "addressing_style")],
)
def test_a_setting_that_can_not_be_honoured_is_refused(tmp_path, config, cause):
    fetch = Fetcher(tmp_path)
    write_config(fetch, f"[default]\n{config}\n")
    assert cause in fetch.error("urls", "b")
