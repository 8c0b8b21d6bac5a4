"""Who gets in."""

import socket
from contextlib import closing
from functools import partial
from urllib.parse import quote

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import paceline
from paceline import serialization
from paceline.cli import main
from paceline.runs.folder import RunFolder
from tests.serving.harness import LINE, Caller, certificate, served

PAGE = "http://localhost:3000"


@pytest.fixture(autouse=True)
def no_token(monkeypatch):
    monkeypatch.delenv("PACELINE_TOKEN", raising=False)


def opens_socket(server, **options):
    try:
        with connect(server.url.replace("http", "ws") + "/v1/ws", proxy=None, **options) as opened:
            opened.send('{"op": "health"}')
            return "training" in opened.recv(60)
    except InvalidStatus:
        return False


def test_it_listens_on_loopback_and_another_address_needs_a_token(tmp_path, monkeypatch):
    with paceline.Server(LINE, port=0) as server:
        assert server._listener._socket.getsockname()[0] == "127.0.0.1"
    monkeypatch.setattr(socket.socket, "bind", lambda *_: pytest.fail("It must refuse before it binds."))
    with pytest.raises(paceline.InputError, match="needs a token"):
        paceline.Server(LINE, out=tmp_path / "run", host="0.0.0.0", port=0)
    assert not (tmp_path / "run").exists()


@pytest.fixture
def bound_hosts(monkeypatch):
    """The hosts that servers tried to bind. Only 127.0.0.1 is really bound."""
    hosts, bind = [], socket.socket.bind

    def bind_loopback(self, address):
        hosts.append(address[0])
        if address[0] != "127.0.0.1":
            raise PermissionError(0, "not in a test")
        bind(self, address)

    monkeypatch.setattr(socket.socket, "bind", bind_loopback)
    return hosts


@pytest.mark.parametrize("way", ["new", "resume", "load"])
def test_another_address_needs_tls_or_a_trusted_network(way, bound_hosts, tmp_path):
    run, (pem, key) = tmp_path / "run", certificate(tmp_path)
    paceline.Server(LINE, out=run, port=0, trusted_network=True).close()
    start = {
        "new": partial(paceline.Server, LINE),
        "resume": partial(paceline.Server.resume, run),
        "load": partial(paceline.Server.load, run),
    }[way]
    with pytest.raises(paceline.InputError, match="plain text"):
        start(host="0.0.0.0", token="s3cret")
    with pytest.raises(paceline.InputError, match="needs a token"):
        start(host="0.0.0.0", trusted_network=True)
    assert bound_hosts == ["127.0.0.1"]
    for protection in ({"trusted_network": True}, {"tls_cert": pem, "tls_key": key}):
        with pytest.raises(paceline.InputError, match="not in a test"):
            start(host="0.0.0.0", token="s3cret", **protection)


def test_the_command_names_the_flag_for_a_trusted_network(bound_hosts, tmp_path, monkeypatch, capsys):
    paceline.Server(LINE, out=tmp_path, port=0).close()
    monkeypatch.setenv("PACELINE_TOKEN", "s3cret")
    for command in ("serve", "resume"):
        assert main([command, str(tmp_path), "--host", "0.0.0.0"]) == 2
        assert "--trusted-network" in capsys.readouterr().err
        assert main([command, str(tmp_path), "--host", "0.0.0.0", "--trusted-network"]) == 2
        assert "not in a test" in capsys.readouterr().err


def test_a_run_folder_neither_holds_nor_decides_access(bound_hosts, tmp_path):
    run, file, (pem, key) = tmp_path / "run", tmp_path / "token", certificate(tmp_path)
    file.write_text("s3cret")
    access = {
        "token_file": str(file),
        "tls_cert": str(pem),
        "tls_key": str(key),
        "trusted_network": True,
        "allow_origin": ["*"],
    }
    paceline.Server(LINE, out=run, port=0, **access).close()
    entries = RunFolder(run).read()
    assert not entries["serve"]["settings"].keys() & {"host", *access}

    entries["serve"]["settings"] |= access | {"host": "0.0.0.0", "port": 0}
    entries["serve"]["guarded"] = False
    RunFolder(run).checkpoint_file(0).write_bytes(serialization.encode(entries))
    with paceline.Server.resume(run) as server, closing(Caller(server.url)) as caller:
        assert server.url.startswith("http://127.0.0.1:")
        assert caller.get("/v1/health")["version"] == 0
        assert caller.get("/v1/health", Origin=PAGE)["code"] == "forbidden_origin"
    with pytest.raises(paceline.InputError, match="plain text"):
        paceline.Server.resume(run, host="0.0.0.0", token="s3cret")
    assert set(bound_hosts) == {"127.0.0.1"}


def test_a_client_sends_no_token_to_another_machine_as_plain_text(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: pytest.fail("It must not look for the host."))
    for url in ("http://trainer.invalid", "trainer.invalid:8765", "http://localhost@trainer.invalid"):
        with pytest.raises(paceline.InputError, match="plain text"):
            paceline.Client(url, token="s3cret")
    paceline.Client("http://trainer.invalid").close()

    monkeypatch.setenv("PACELINE_TOKEN", "s3cret")
    with pytest.raises(paceline.InputError, match="plain text"):
        paceline.Client("http://trainer.invalid")
    paceline.Client("http://trainer.invalid", trusted_network=True).close()
    for url in ("https://trainer.invalid", "http://localhost:1", "http://[::1]:1"):
        paceline.Client(url).close()


@pytest.mark.parametrize("source", ["variable", "file"])
def test_every_route_needs_the_token(source, tmp_path, monkeypatch):
    file = tmp_path / "token"
    file.write_bytes(b"\xef\xbb\xbfs3cret\r\n")
    monkeypatch.setenv("PACELINE_TOKEN", "s3cret" if source == "variable" else "other")
    with served(out=tmp_path / "run", token_file=file if source == "file" else None) as (server, caller, _):
        for path in ("/v1/health", "/v1/policy", "/v1/metrics", "/v1/episodes", "/v1/health?token=s3cret"):
            for offered in ("", "Bearer ", "Bearer s3cre", "Bearer s3crét", "Basic s3cret", "s3cret"):
                assert (caller.get(path, Authorization=offered)["code"], caller.status) == (
                    "unauthorized",
                    401,
                )
        assert caller.get("/v1/health", Authorization="Bearer s3cret", Host="trainer.example")["version"] == 0
        assert not opens_socket(server)
        assert not opens_socket(server, subprotocols=["bearer", "wrong"])
        assert opens_socket(server, subprotocols=["bearer", "s3cret"])
        assert opens_socket(server, additional_headers={"Authorization": "Bearer s3cret"})
        with paceline.Client(server.url, token="s3cret") as client:
            assert client.health()["state"] == "training"
    assert not any(b"s3cret" in path.read_bytes() for path in (tmp_path / "run").rglob("*.*"))


@pytest.mark.parametrize(
    ("token", "is_a_subprotocol"), [("a/b+c==", False), ("(a,b)", False), ("a%41+", True)]
)
def test_any_token_can_be_offered_as_a_subprotocol(token, is_a_subprotocol):
    encoded = quote(token, safe="")
    with served(token=token) as (server, caller, _):
        assert opens_socket(server, subprotocols=["bearer", encoded])
        assert not opens_socket(server, subprotocols=["bearer", encoded[:-3]])
        assert caller.get("/v1/health", Authorization=f"Bearer {encoded}")["code"] == "unauthorized"
        if is_a_subprotocol:
            assert opens_socket(server, subprotocols=["bearer", token])


def test_a_web_page_gets_in_only_from_an_allowed_origin():
    with served(allow_origin=PAGE) as (server, caller, _):
        for headers, code in [
            ({"Origin": "http://evil.example"}, "forbidden_origin"),
            ({"Origin": "http://localhost:3001"}, "forbidden_origin"),
            ({"Origin": "null"}, "forbidden_origin"),
            ({"Sec-Fetch-Site": "cross-site"}, "forbidden_origin"),
            ({"Origin": "http://evil.example:80", "Host": "evil.example:80"}, "forbidden_host"),
            ({"Host": "127.0.0.1.evil.example"}, "forbidden_host"),
        ]:
            assert caller.send("POST", "/v1/episodes", "{}", headers)["code"] == code
            assert "Access-Control-Allow-Origin" not in caller.headers
        assert caller.get("/v1/health", Host="[::1]:80")["open_episodes"] == 0
        assert not opens_socket(server, origin="http://evil.example")
        assert opens_socket(server, origin=PAGE)
        with closing(Caller(server.url, {"Origin": PAGE})) as page:
            page.send("OPTIONS", "/v1/episodes", None, {"Access-Control-Request-Method": "POST"})
            assert page.headers["Access-Control-Allow-Origin"] == PAGE
            page.open()
            assert page.headers["Access-Control-Allow-Origin"] == PAGE


def test_an_origin_may_name_its_default_port():
    with served(allow_origin=["https://game.example:443", "http://game.example:8080"]) as (server, _, _):
        assert opens_socket(server, origin="https://game.example")
        assert opens_socket(server, origin="https://game.example:443")
        assert not opens_socket(server, origin="http://game.example")


def test_tls(tmp_path):
    pem, key = certificate(tmp_path)
    with pytest.raises(paceline.InputError, match="Cannot load a PEM certificate"):
        paceline.Server(LINE, port=0, tls_cert=pem)
    with paceline.Server(LINE, port=0, tls_cert=pem, tls_key=key) as server:
        with paceline.Client(server.url, ca_file=str(pem)) as client:
            assert client.act([0]) in (0, 1)
        with paceline.Client(server.url) as client, pytest.raises(paceline.InputError, match="not trusted"):
            client.health()


def test_a_port_in_use_is_named_and_leaves_no_run(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(paceline.InputError, match=rf"Cannot listen on 127\.0\.0\.1, port {port}"):
            paceline.Server(LINE, out=tmp_path / "run", port=port)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("exists", [False, True])
def test_an_unusable_ca_file_is_named(exists, tmp_path):
    file = tmp_path / "trusted.pem"
    if exists:
        file.write_text("no certificate")
    with pytest.raises(paceline.InputError, match=r"ca_file .*trusted\.pem"):
        paceline.Client("https://127.0.0.1", ca_file=str(file))  # It connects only at its first request.
