"""What `Storage` makes of the answers of a real S3 server, and of Lance's words for them."""

from dataclasses import replace

import lance
import pyarrow as pa
import pytest

from omnifeed.store import open_source, storage
from omnifeed.store.errors import Halt, NoSource, Reason, Unreachable, UsageError
from omnifeed.store.lance.dataset import Dataset
from omnifeed.store.storage import Storage
from omnifeed.store.storage_errors import Missing, translate
from tests.support.http_proxy import Stall, Status

MISLEADING = ["notfound", "not found", "AccessDenied", "login_attempts", "timed out", "No space left"]


@pytest.fixture
def proxy(s3):
    with s3.proxy() as proxy:
        yield proxy


@pytest.fixture
def table(tmp_path):
    lance.write_dataset(pa.table({"id": range(5000)}), tmp_path / "t.lance")
    return tmp_path / "t.lance"


def options(access, **more):
    return access.storage_options | {"client_max_retries": "0", "lance_aimd_max_retries": "0"} | more


def scan(files):
    with files.translating(files.root):
        return Dataset(files, files.root).version(1).full_handle.to_table().num_rows


def requests(files):
    """Each way in which the storage is asked, through either client."""
    return [
        lambda: files.read(f"{files.root}/file"),
        lambda: files.exists(f"{files.root}/file"),
        lambda: files.list(files.root),
        Dataset(files, files.root).latest,
    ]


@pytest.mark.parametrize("folder", [*MISLEADING, "/".join(["long" * 50] * 4)], ids=lambda text: text[:16])
def test_a_path_does_not_decide_what_a_failure_means(s3, proxy, name, folder):
    files = Storage(s3.uri(f"{name}/{folder}"), options(proxy.reader))
    assert [request() for request in requests(files)] == [None, False, [], None]
    for fault, error in ((Status(503), Unreachable), (Stall(0), Unreachable), (Status(403, "Any"), Halt)):
        proxy.inject(fault, times=None)
        for request in requests(files):
            with pytest.raises(error) as raised:
                request()
            assert error is Unreachable or raised.value.reason == Reason.DENIED
        proxy.heal()


@pytest.mark.parametrize("folder", MISLEADING)
def test_damage_and_loss_on_a_disk_are_told_apart_under_any_name(table, folder):
    path = table.rename(table.with_name(folder))
    (data,) = path.glob("data/*")
    data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(Halt) as raised:
        scan(Storage(str(path)))
    assert raised.value.reason == Reason.CORRUPT
    data.unlink()
    with pytest.raises(Missing):
        scan(Storage(str(path)))


@pytest.mark.parametrize("share", [0, 0.1, 0.99])
def test_an_object_that_was_cut_short_is_damage(s3, name, tmp_path, share):
    lance.write_dataset(pa.table({"id": [hash((n,)) for n in range(50_000)]}), tmp_path)
    (data,) = tmp_path.glob("data/*")
    data.write_bytes(data.read_bytes()[: int(data.stat().st_size * share)])
    with pytest.raises(Halt) as raised:
        scan(Storage(s3.upload(tmp_path, name), options(s3.reader)))
    assert raised.value.reason == Reason.CORRUPT


@pytest.mark.parametrize("fault", [Status(502, "NotFound"), Status(429), Status(400, "RequestTimeout")])
def test_the_status_counts_and_not_the_words_in_the_body(s3, proxy, name, fault):
    proxy.inject(fault, times=None)
    for request in requests(Storage(s3.uri(name), options(proxy.reader))):
        with pytest.raises(Unreachable):
            request()


@pytest.mark.parametrize("code", ["ExpiredToken", "InvalidToken", "TokenRefreshRequired"])
def test_a_bad_token_is_a_refusal_although_its_status_is_400(s3, proxy, name, code):
    proxy.inject(Status(400, code), times=None)
    for request in requests(Storage(s3.uri(name), options(proxy.reader))):
        with pytest.raises(Halt, match=code) as raised:
            request()
        assert raised.value.reason == Reason.DENIED


@pytest.mark.parametrize("code", ["NoSuchBucket", "NoRoute"])
def test_a_bucket_that_is_not_found_drops_no_table(s3, proxy, name, table, code):
    uri = s3.upload(table.parent, name)
    folder = open_source(uri, key="id", storage_options=options(proxy.reader))
    part = folder.partitions()["t"]
    proxy.inject(Status(404, code), times=None)
    for request in (folder.partitions, part.head):
        with pytest.raises(Unreachable):
            request()
    with pytest.raises(NoSource, match="Check the path"):
        open_source(uri, storage_options=options(proxy.reader))
    proxy.heal()
    assert folder.partitions()["t"].head().version == 1


def test_a_wrong_region_or_scheme_is_not_tried_for_ever(s3, proxy, name):
    def refused(words, **wrong):
        for request in requests(Storage(s3.uri(name), options(proxy.reader, **wrong))):
            with pytest.raises(Halt, match=words) as raised:
                request()
            assert raised.value.reason == Reason.SETTINGS
        with pytest.raises(UsageError, match=words):
            open_source(s3.uri(name), storage_options=options(proxy.reader, **wrong))

    refused("Check aws_region", aws_region="eu-west-1")
    refused("needs allow_http", allow_http="false")
    proxy.inject(Status(301, "PermanentRedirect"), times=None)
    refused("Check aws_region")


@pytest.mark.parametrize(
    ("text", "error"),
    [
        ("Generic S3 error: Failed to resolve region for bucket 'sparse'", Unreachable),
        ("Generic S3 error: Failed to parse the region for bucket 'sparse'", Unreachable),
        ("Generic S3 error: Bucket 'sparse' not found", Unreachable),
        (
            'Failed to get AWS credentials: Os { code: 2, kind: NotFound, message: "No such file" }',
            Unreachable,
        ),
        ('Generic Config error: failed to parse "30" as Duration', UsageError),
    ],
)
def test_failures_to_find_a_region_or_credentials(monkeypatch, text, error):
    """Only AWS itself causes most of these, so the client is replaced by its words."""

    def fail(*_, **__):
        raise OSError(f"LanceError(IO): {text}")

    monkeypatch.setattr(storage, "LanceFileSession", fail)
    with pytest.raises(error):
        Storage("s3://sparse/db").read("s3://sparse/db/file")


def test_the_token_that_an_error_body_quotes_is_not_shown(s3, proxy, name):
    quoting = "ExpiredToken</Code><Message>Too old.</Message><Token-0>t-5e1f</Token-0><Code>"
    proxy.inject(Status(400, quoting))
    with pytest.raises(Halt, match="400 Bad Request: ExpiredToken: Too old") as raised:
        Storage(s3.uri(name), options(proxy.reader)).list(s3.uri(name))
    assert "t-5e1f" not in str(raised.value)


def test_the_environment_does_not_undo_the_options(s3, proxy, name, monkeypatch):
    ambient = replace(s3.reader, key="other").env
    ambient |= {"AWS_SESSION_TOKEN": "of-other", "AWS_ENDPOINT_URL_S3": s3.reader.endpoint}
    for variable, value in ambient.items():
        monkeypatch.setenv(variable, value)
    given = options(proxy.reader)
    for spelling in (given, {key.removeprefix("aws_").upper(): value for key, value in given.items()}):
        proxy.requests.clear()
        assert Storage(s3.uri(name), spelling).fresh().list(s3.uri(name)) == []
        assert len(proxy.requests) == 1


@pytest.mark.parametrize(("variables", "tries"), [({}, 4), ({"OBJECT_STORE_CLIENT_MAX_RETRIES": "1"}, 2)])
def test_the_clients_own_retries(s3, proxy, name, monkeypatch, variables, tries):
    for variable, value in {"CLIENT_RETRY_TIMEOUT": "not Lance's", **variables}.items():
        monkeypatch.setenv(variable, value)
    proxy.inject(Status(503), times=None)
    files = Storage(s3.uri(name), proxy.reader.storage_options | {"lance_aimd_max_retries": "0"})
    with pytest.raises(Unreachable, match="retry_timeout: 10s"):
        files.exists(s3.uri(f"{name}/file"))
    assert len(proxy.requests) == tries


def test_tables_whose_names_mean_something_in_a_url(s3, name, tmp_path):
    names = ["a b", "a%20b", "a#b", "a?b", "a+b", "a%b", "ü~"]
    for rows, table in enumerate(names, 1):
        lance.write_dataset(pa.table({"id": range(rows)}), tmp_path / "new")
        (tmp_path / "new").rename(tmp_path / f"{table}.lance")
    uri = s3.upload(tmp_path, name)
    assert set(open_source(uri, key="id", storage_options=options(s3.reader)).partitions()) == set(names)
    files = Storage(uri, options(s3.reader))
    assert [scan(files.under(f"{table}.lance")) for table in names] == [1, 2, 3, 4, 5, 6, 7]


@pytest.mark.parametrize("folder", ["crm.lance", "two words"])
def test_a_folders_marker_is_not_one_of_its_files(s3, name, folder):
    files = Storage(s3.uri(f"{name}/{folder}"), options(s3.reader))
    s3.put(f"{name}/{folder}/", b"")
    with pytest.raises(Unreachable):
        files.require_root()
    s3.put(f"{name}/{folder}/{folder}", b"")
    assert files.list(files.root) == [folder]


def test_a_listing_goes_past_its_first_page(s3, proxy, name):
    names = [f"{n:04}" for n in range(1001)]
    for each in names:
        s3.put(f"{name}/{each}", b"")
    assert Storage(s3.uri(name), options(proxy.reader)).list(s3.uri(name)) == names
    assert len(proxy.requests) == 2


def test_a_batch_beyond_what_arrow_holds_is_a_limit_and_no_damage():
    failure = translate(OSError("LanceError(Arrow): Offset overflow error: 2280108890"), "t", "/t")
    assert failure.reason == "limit"
