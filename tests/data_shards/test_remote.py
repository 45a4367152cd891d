import base64
import shutil
import sys
import traceback

import httpx2 as httpx
import pytest

from data_shards._foreign.indexing import Choices
from data_shards.errors import ShardError
from data_shards.locate import open_shards
from data_shards.pack import pack
from data_shards.verify import verify
from engine import NacreError
from engine.backbone.load import load_pretrained
from tests.data_shards.helpers import both_splits, command, in_memory, put, write_samples, write_timm

TAR = "train-000001.tar"


@pytest.fixture
def packed(server, tmp_path):
    for number in range(10):
        put(tmp_path, f"photos/{number % 2}/{number}.png")
    return pack(tmp_path / "photos", server.root / "pets", shard_mb=0.008, progress=False)


def tar_requests(server):
    return {name: count for name, count in server.requests.items() if name.endswith(".tar")}


def fetched(url):
    verify(shards := open_shards(url))
    return shards


def test_broken_transfers_are_repeated_and_a_whole_copy_works_offline(server, packed):
    server.faults = {
        TAR: ["drop", "drop unannounced", "alter"],
        "train-000000.tar": ["endless"],
        "index.json": ["drop", "drop unannounced", "busy"],
        "samples.npy": ["alter", "endless"],
    }
    shards = fetched(server.url + "/")
    assert not any(server.faults.values())
    server.requests.clear()
    assert (shards.name, shards.digest, both_splits(shards)) == ("pets", packed.digest, both_splits(packed))
    assert both_splits(open_shards(str(shards.folder))) == both_splits(packed)
    done = command("verify", server.url)
    assert (done.stdout, server.requests) == (f"{shards}, all intact\n", {"index.json": 1})


@pytest.mark.parametrize("fault", ["drop", "alter"])
def test_a_transfer_that_keeps_breaking_is_named_and_the_next_run_goes_on(server, packed, cache, fault):
    server.faults = {TAR: [fault] * 4}
    with pytest.raises(ShardError, match=f"cannot download {server.url}/{TAR} .*tried 4 times"):
        fetched(server.url)
    assert not list(cache.rglob(f"*{TAR}*"))
    assert both_splits(fetched(server.url)) == both_splits(packed)
    assert tar_requests(server) == {shard.name: 1 for shard in packed.shards} | {TAR: 5}


def test_a_replaced_set_is_noticed_and_the_old_copy_is_left_whole(server, packed, tmp_path):
    expected, old = both_splits(packed), fetched(server.url)
    shutil.rmtree(packed.folder)
    new = pack(tmp_path / "photos", packed.folder, holdout=0.5, progress=False)
    assert both_splits(open_shards(server.url)) == both_splits(new) != expected
    assert both_splits(old) == expected


def test_missing_and_escaping_files_are_named(server, packed):
    with pytest.raises(ShardError, match=f"found no index.json .* at {server.url}/nowhere"):
        open_shards(f"{server.url}/nowhere")
    (packed.folder / TAR).rename(server.root / TAR)
    with pytest.raises(ShardError, match=f"{server.url}/{TAR} is missing"):
        both_splits(open_shards(server.url))
    server.requests.clear()
    index = packed.folder / "index.json"
    index.write_text(index.read_text().replace(TAR, f"../{TAR}"))
    with pytest.raises(ShardError, match="leaves the folder"):
        open_shards(server.url)
    assert not tar_requests(server)


def test_a_host_that_refuses_missing_files_still_serves_the_set(server):
    server.missing_status, expected = 403, write_timm(server.root / "pets")
    assert both_splits(open_shards(server.url)) == expected
    with pytest.raises(ShardError, match=r"403.*check your access"):
        open_shards(f"{server.url}/nowhere")


@pytest.mark.parametrize(
    ("status", "code", "words"),
    [
        (403, "GatedRepo", "gated"),
        (404, "RepoNotFound", "no such repository"),
        (429, "", "rate limit"),
        (0, "", "OFFLINE"),
    ],
)
@pytest.mark.usefixtures("cache")
def test_the_hubs_errors_are_told_apart(monkeypatch, status, code, words):
    """For a set and for the backbone, through the hub's own client, on a transport that opens no connection."""
    from huggingface_hub import constants
    from huggingface_hub.utils import _http

    def reply(request):
        return httpx.Response(status, headers={"X-Error-Code": code, "Retry-After": "0"})

    client = httpx.Client(transport=httpx.MockTransport(reply), event_hooks={"request": [_http.hf_request_event_hook]})
    monkeypatch.setattr(_http, "_GLOBAL_CLIENT", client)
    monkeypatch.setattr(_http.time, "sleep", lambda _: None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", not status)
    with pytest.raises(ShardError, match=words):
        open_shards(f"hf://datasets/owner/name-{status}")
    with pytest.raises(NacreError, match=words):
        load_pretrained("test_vit", None, None)


def test_credentials_reach_the_server_and_nothing_else(server, packed, cache, caplog):
    password, token = "open-sesame", "token=abracadabra"
    url = f"{server.url.replace('//', f'//ali:{password}@')}?{token}"
    server.access = (f"Basic {base64.b64encode(f'ali:{password}'.encode()).decode()}", token)
    server.faults = {TAR: ["busy"] * 4}
    seen = []
    for attempt, message in [(url, "503"), (url + "x", "403.*access"), (url.replace("@", "/@"), "malformed")]:
        with pytest.raises(ShardError, match=message) as caught:
            fetched(attempt)
        seen += traceback.format_exception(caught.value)
    seen.append(str(fetched(url)))
    seen += caplog.messages
    seen += [f"{path} {path.read_bytes()}" for path in cache.rglob("*") if path.is_file()]
    assert not [text for text in seen if password in text or "abracadabra" in text]


@pytest.mark.parametrize("indexed", [False, True])
def test_tars_from_elsewhere(server, indexed):
    expected = write_timm(server.root / "pets")
    if indexed:
        open_shards(str(server.root / "pets"))
    server.faults = {"pets-train-0001.tar": ["drop", "drop unannounced"]}
    assert both_splits(open_shards(server.url)) == expected
    assert server.requests["_info.json"] == (0 if indexed else 1)
    server.requests.clear()
    assert both_splits(open_shards(server.url)) == expected
    assert not tar_requests(server)


@pytest.mark.usefixtures("cache")
def test_bare_tars_in_a_bucket_are_listed_and_only_the_chosen_are_downloaded(tmp_path, monkeypatch):
    bucket = in_memory(monkeypatch, "s3")
    images = {}
    for name in ("train/0.tar", "val-0.tar", "test-0.tar"):
        [images[name]] = write_samples(tmp_path / name, [3])
        bucket.pipe_file(f"s3://bucket/pets/{name}", (tmp_path / name).read_bytes())
    shards = open_shards("s3://bucket/pets", Choices(test="val"))
    assert both_splits(shards) == {"train": [("3", images["train/0.tar"])], "test": [("3", images["val-0.tar"])]}
    assert open_shards("s3://bucket/pets").digest == shards.digest
    assert not (shards.folder / "test-0.tar").exists()
    for path in [*shards.folder.rglob("*.tar"), *shards.folder.glob("nacre-index/[!.]*")]:
        bucket.pipe_file(f"s3://bucket/indexed/{path.relative_to(shards.folder)}", path.read_bytes())
    streamed = open_shards("s3://bucket/indexed")
    assert both_splits(streamed) == both_splits(shards)
    assert not list(streamed.folder.rglob("*.tar"))


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("s3://bucket/pets", "pip install s3fs"),
        ("gs://bucket/pets", "pip install gcsfs"),
        ("s3://key:secret@bucket/pets", "^s3://bucket/pets: .* from the environment"),
        ("simplecache::s3://bucket/pets", "starts with one of https://"),
    ],
)
def test_a_url_that_cannot_be_used_says_why(monkeypatch, url, message):
    for backend in ("s3fs", "gcsfs"):
        monkeypatch.setitem(sys.modules, backend, None)
    with pytest.raises(ShardError, match=message):
        open_shards(url)
