"""TLS, SASL and passwords against real servers. No secret reaches a log, a metric or a report."""

import subprocess

import pytest

from devtools.servers import Kafka, Redis, free_port
from ebbwatch.consumers.metrics import exposition
from ebbwatch.log import cluster
from tests.consumers.support import changed, counts, raise_alert, topic
from tests.support import drain, send

pytestmark = pytest.mark.usefixtures("scripted")
PASSWORD = "hunter2-secret"


@pytest.fixture(scope="module")
def keys(tmp_path_factory, program):
    """A certificate for 127.0.0.1 that is its own authority, and another that nobody trusts."""
    folder, openssl = tmp_path_factory.mktemp("keys"), program("openssl")
    for name in ("ours", "other"):
        request = f"req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        command = [openssl, *request.split(), "-keyout", f"{name}.key", "-out", f"{name}.crt"]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
    locking = ["pkey", "-in", "ours.key", "-out", "locked.key", "-aes256", "-passout", f"pass:{PASSWORD}"]
    subprocess.run([openssl, *locking], cwd=folder, check=True)
    (folder / "ours.pem").write_text((folder / "ours.key").read_text() + (folder / "ours.crt").read_text())
    return folder


@pytest.fixture(scope="module")
def broker(keys, start_module_server):
    from confluent_kafka.admin import AdminClient, ScramCredentialInfo, ScramMechanism, UserScramCredentialUpsertion

    jaas, login = "listener.name.sasl_ssl.{}.sasl.jaas.config", "org.apache.kafka.common.security"
    properties = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": keys / "ours.pem",
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": keys / "ours.crt",
        "listener.name.ssl.ssl.client.auth": "required",
        "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-512",
        jaas.format("plain"): f'{login}.plain.PlainLoginModule required user_ebb="{PASSWORD}";',
        jaas.format("scram-sha-512"): f"{login}.scram.ScramLoginModule required;",
    }
    broker = start_module_server(Kafka, properties, listeners=["SSL", "SASL_SSL"])
    admin = AdminClient({"bootstrap.servers": broker.address})
    user = UserScramCredentialUpsertion(
        "ebb", ScramCredentialInfo(ScramMechanism.SCRAM_SHA_512, 4096), PASSWORD.encode()
    )
    admin.alter_user_scram_credentials([user])["ebb"].result()
    return broker


@pytest.fixture(scope="module")
def secure_redis(keys, start_module_server):
    port = free_port()
    files = {"tls-cert-file": keys / "ours.crt", "tls-key-file": keys / "ours.key", "tls-auth-clients": "no"}
    start_module_server(Redis, {"port": 0, "tls-port": port, "requirepass": PASSWORD, **files})
    return f"rediss://:{PASSWORD}@127.0.0.1:{port}?ssl_ca_certs={keys / 'ours.crt'}"


@pytest.fixture
def secured(embedded_settings, broker, secure_redis, keys):
    login = {"kafka_username": "ebb", "kafka_password": PASSWORD, "kafka_ca_file": str(keys / "ours.crt")}
    return changed(embedded_settings, kafka=broker.addresses["SASL_SSL"], state=secure_redis, partitions=1, **login)


@pytest.mark.parametrize("login", ["PLAIN", "SCRAM-SHA-512", "certificate"])
def test_both_clients_work_over_tls(secured, broker, keys, login, cli, caplog):
    if login == "certificate":
        files = {"kafka_cert_file": str(keys / "ours.crt"), "kafka_key_file": str(keys / "locked.key")}
        no_sasl = {"kafka": broker.addresses["SSL"], "kafka_username": None, "kafka_password": None}
        settings = changed(secured, kafka_key_password=PASSWORD, **files, **no_sasl)
    else:
        settings = changed(secured, kafka_sasl_mechanism=login)
    send(settings, ["a"])  # kafka-python creates the topics
    raise_alert(settings, "a")
    worker = drain(settings)
    assert (counts(settings), len(topic(settings, "alerts"))) == ({"applied": 1}, 1)
    shown = cli("doctor", settings=settings).stdout, exposition([worker]).decode(), caplog.text, repr(settings)
    assert PASSWORD not in "".join(shown)


@pytest.mark.parametrize(
    ("setting", "old", "new", "advice"),
    [
        ("kafka_password", PASSWORD, f"{PASSWORD}!", "refused the login"),
        ("kafka_ca_file", "ours", "other", "certificate verify failed"),
        ("kafka_ca_file", "ours", "missing", "There is no file"),
        ("state", PASSWORD, f"{PASSWORD}!", "refused the password"),
        ("state", PASSWORD, f"1/{PASSWORD}", "percent-encoded"),
        ("state", "ours", "other", "certificate verify failed"),
        ("state", "rediss:", "redis:", "need rediss://"),
    ],
)
def test_a_wrong_secret_or_certificate_is_named_and_never_shown(secured, cli, monkeypatch, setting, old, new, advice):
    monkeypatch.setattr(cluster, "CONNECT_SECONDS", 2)
    settings = changed(secured, **{setting: getattr(secured, setting).replace(old, new)})
    refused = cli("consume", "orders", "--drain", settings=settings, check=False)
    assert (refused.exit_code, advice in refused.stderr, PASSWORD in refused.stderr) == (1, True, False), refused.stderr
