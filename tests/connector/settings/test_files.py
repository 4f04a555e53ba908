"""`${file:PATH}`. test_rotation.py has the services that refuse a login."""

import logging
import pickle

import pytest

from omnifeed.connector import secrets
from omnifeed.connector.settings.load import load_settings
from omnifeed.store import UsageError
from tests.support.cli import omnifeed


@pytest.fixture
def file(tmp_path):
    def save(content, name="secret"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return f"${{file:{tmp_path / name}}}"

    return save


def password(written):
    return load_settings({"kafka": {"client": {"sasl.password": written}}}).kafka.client["sasl.password"]


@pytest.mark.parametrize("saved", ["%s", "%s\n", "%s\r\n", "%s\n\n", "\ufeff%s", "\ufeff%s\r\n"])
def test_a_file_is_text_however_it_was_saved(file, saved):
    text = "zoë: [a # ${HOME} ${file:x}"
    assert password(file(saved % text)) == text


def test_any_value_or_part_of_one_may_come_from_a_file(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LOGIN", "feed")
    monkeypatch.setenv("OMNIFEED_SOURCE_TOKEN", file("the-token-1\n", "token"))
    file("open-sesame\n", "a b")
    settings = load_settings(
        {
            "kafka": {"partitions": file("3\n", "n"), "client": {"client.id": "$${file:none}"}},
            "schema_registry": {"url": "http://r", "basic.auth.user.info": "${LOGIN}:${ File: a b }"},
            "source": {"ca_file": "${file:~/a b}"},
        },
        [f"select.types=[Pet, {file('Ox', 'type')}]"],
        {"name": file("crm", "name")},
    )
    assert (settings.name, settings.kafka.partitions, settings.select.types) == ("crm", 3, ("Pet", "Ox"))
    assert settings.schema_registry["basic.auth.user.info"] == "feed:open-sesame"
    assert (settings.source.ca_file, settings.kafka.client["client.id"]) == ("open-sesame", "${file:none}")
    assert settings.login("source.token").value == "the-token-1"


def test_a_file_that_is_overridden_or_ignored_need_not_exist():
    given = {"name": "${file:/missing}", "kafka": {"brokers": "${file:/missing}"}}
    assert load_settings(given, ["name=crm"], ignored=["kafka.brokers"]).name == "crm"


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (" \n", "is empty"),
        ("hunter2222".encode("utf-16"), "Save the file as UTF-8"),
        ("hunter2222".encode("utf-16-le"), "Save the file as UTF-8"),
        ("hunter2222" * 110_000, "Is it the right file"),
    ],
    ids=["empty", "UTF-16", "no BOM", "large"],
)
def test_an_unusable_file_is_named_and_not_shown(file, content, words):
    with pytest.raises(
        UsageError, match=rf"kafka.client.sasl.password uses the file /.*secret.*{words}"
    ) as error:
        password(file(content))
    assert "hunter" not in str(error.value)


@pytest.mark.parametrize(
    ("written", "words"),
    [("${file:/missing}", "No such file"), ("${file:}", "plain path"), ("${file:${HOME}/x}", "plain path")],
)
def test_a_wrong_path_is_refused(written, words):
    with pytest.raises(UsageError, match=words):
        password(written)


@pytest.mark.parametrize("key", ["source.uri", "source.branch", "format", "select.where.t", "start"])
def test_the_contents_reach_no_message_whatever_the_setting(file, recorded, key):
    settings = {"source.uri": str(recorded("basics").graph), key: file(f"Mistaken-{key[-3:]}-77\n")}
    result = omnifeed("changes", "-v", settings=settings, status=2)
    assert "mistaken" not in result.stderr.lower()


def test_a_login_changes_only_after_a_refusal_and_nothing_else_does(file):
    options = {"aws_endpoint": file("http://one", "host"), "aws_secret_access_key": file("first-key")}
    settings = load_settings(
        {"source": {"storage_options": options}, "select": {"hash_key": file("first-key")}}
    )
    login = settings.login("source.storage_options")
    first = login.value
    assert not login.renew(first)
    file("second-key")
    file("http://two", "host")
    assert login.value == first
    assert login.renew(first) and login.renew(first)  # The second is another client with the same old key.
    assert login.value == {"aws_endpoint": "http://one", "aws_secret_access_key": "second-key"}
    assert (login.renewals, settings.select.hash_key_bytes) == (1, b"first-key")
    assert secrets.scrub("first-key second-key") == "*** ***"
    assert pickle.loads(pickle.dumps(settings)).login("source.storage_options").value == login.value


def test_a_file_that_is_being_rewritten_leaves_the_login_as_it_was(file, caplog):
    login = load_settings({"source": {"token": file("first-token")}}).login("source.token")
    file("")
    with caplog.at_level(logging.WARNING, "omnifeed"):
        assert not login.renew("first-token") and not login.renew("first-token")
    assert caplog.text.count("is empty") == 1
    file("second-token")
    assert login.renew("first-token") and login.value == "second-token"


def test_replaced_tokens_do_not_pile_up(file):
    login = load_settings({"source": {"token": file("token-0")}}).login("source.token")
    known = len(secrets._secrets)
    for number in range(1, 50):
        file(f"token-{number}")
        assert login.renew(login.value)
    assert len(secrets._secrets) == known
