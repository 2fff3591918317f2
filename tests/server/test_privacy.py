"""Only pixels leave, and only for the server that is named. Its key goes nowhere else."""

import base64
import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import ExifTags, Image
from server.stand_in import NAME, error, long, photos

import vlmbatch
from vlmbatch.server.connection import Connection

KEY = "sk-5ecret/key-0123"


def step(name, server=None, more=""):
    where = f'server = "{server.url}"\nmodel = "{NAME}"\n' if server else ""
    return f'[[step]]\nname = "{name}"\ntask = "caption"\n{where}{more}\n'


def keys(server):
    return {asked.headers["authorization"] for asked in server.seen}


def test_the_server_gets_upright_small_pixels_and_nothing_else(remote, server, desk):
    image, exif = Image.new("RGB", (3000, 2000), "blue"), Image.Exif()
    image.paste("red", (0, 0, 3000, 500))
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "private"})
    image.save("private.jpg", exif=exif, comment="private", xmp=b"<x>private</x>")
    Image.new("RGB", (64, 64)).save("private-small.jpg", comment="private")
    Image.new("RGBA", (8, 4)).save("private.webp")
    done = remote("caption", "private.jpg", "private-small.jpg", "private.webp", "--detail", "medium")
    assert f"Model: {NAME} on {server.url}" in done.err and f"The pictures go to {server.url}." in done.err
    tiny, small, large = sorted((asked.images[0] for asked in server.rows), key=lambda one: one.height)
    assert (tiny.size, small.size, large.size) == ((64, 32), (64, 64), (836, 1254))
    assert large.getpixel((830, 600))[0] > 240 and large.getpixel((5, 600))[2] > 240
    for asked in server.rows:
        sent = asked.files[0] + json.dumps([asked.body, asked.headers.items()]).encode()
        assert b"private" not in sent and [name for name, _ in asked.images[0].applist] == ["APP0"]


def test_a_name_that_is_also_a_folder_stays_a_name(remote, server):
    photos(1)
    assert remote("caption", "photos", model="photos").code == 0 and server.rows[0].body["model"] == "photos"


@pytest.mark.parametrize("place", ["variable", *long("password", "query")])
def test_the_key_and_the_address_are_in_no_file_and_the_key_in_no_message(desk, server, monkeypatch, place):
    photos(3)
    url, secret = server.url, KEY.replace("/", "%2F")
    if place == "variable":
        monkeypatch.setenv("VLMBATCH_API_KEY", KEY + "\n")
    else:
        url = url.replace("//", f"//me:{secret}@") if place == "password" else f"{url}?code={secret}"

    def echo(asked):
        said = f"Got {asked.headers['authorization']} at {asked.handler.path} for {KEY}"
        return error(400, said) if asked.number == 1 else asked.reply(said)

    server.script, flags = echo, ["--server", url, "-m", NAME, "--debug"]
    runs = [desk("caption", "photos", "-o", "out.jsonl", *flags), desk("status", "out.jsonl", "--json")]
    runs += [desk("doctor", *flags), desk("caption", "photos", "--dry-run", *flags)]
    with vlmbatch.Model(NAME, server=url) as model:
        shown = repr(model)
    server.every = lambda asked: error(401, f"Wrong key {KEY}")
    runs += [desk("caption", "photos", *flags), desk("doctor", *flags)]
    assert [run.code for run in runs] == [3, 0, 0, 0, 1, 1]
    basic = base64.b64encode(f"me:{KEY}".encode()).decode()
    assert keys(server) == {{"variable": f"Bearer {KEY}", "password": f"Basic {basic}", "query": None}[place]}
    stored = b"".join(file.read_bytes() for file in Path().glob("*out.jsonl*")).decode(errors="replace")
    everything = stored + shown + "".join(run.out + run.err for run in runs)
    assert "5ecret" not in everything and basic not in everything and f":{server.port}" not in stored


@pytest.mark.parametrize(
    "url", ["localhost:1/v1", "http://me:5ecret/x@127.0.0.1:1", "http://me:5ecret@[", "ftp://a"]
)
def test_a_wrong_url_is_refused_and_not_repeated(desk, url):
    refused = desk("caption", "--server", url, "-m", NAME)
    assert refused.code == 2 and "must be a URL" in refused.err and "5ecret" not in refused.err


def test_a_wrong_key_stops_the_run_at_its_first_request(remote, server):
    photos(3)
    server.every = lambda asked: error(401, "Invalid API key")
    stopped = remote("caption", "photos")
    assert (stopped.code, len(server.seen)) == (1, 1) and "put its key in VLMBATCH_API_KEY" in stopped.err


@pytest.mark.parametrize("after", [0, 4])
@pytest.mark.parametrize("status", [307, *long(302)])
def test_a_redirect_is_not_followed(remote, server, stand_ins, status, after):
    photos(6)
    other = stand_ins()
    server.every = lambda asked: len(server.seen) > after and error(status, Location=f"{other.url}/x")
    stopped = remote("caption", "photos")
    assert stopped.code == 1 and f"redirects to {other.url}" in stopped.err and not other.sockets


def test_a_proxy_carries_only_what_it_cannot_read(remote, stand_ins, monkeypatch):
    photos(1)
    proxy = stand_ins()
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.port}")
    monkeypatch.setenv("no_proxy", "inside.example")
    assert remote("caption", "photos").code == 0 and not proxy.sockets
    urls = [
        "http://gpu.example",
        "https://localhost",
        "https://[::1]",
        "https://inside.example",
        "https://gpu.example",
    ]
    assert [bool(Connection(url, "KEY")._proxy) for url in urls] == [False] * 4 + [True]


def test_a_job_with_one_server_sends_it_the_key(desk, server, monkeypatch):
    photos(1)
    monkeypatch.setenv("VLMBATCH_API_KEY", KEY)
    desk.write("job.toml", step("a", server) + step("b", server, 'style = "detailed"'))
    done = desk("run", "job.toml", "photos")
    assert done.code == 0 and keys(server) == {f"Bearer {KEY}"} and done.err.count("Model:") == 1


def test_a_jobs_other_servers_do_not_get_the_key(desk, stand_ins, monkeypatch):
    photos(1)
    mine, theirs = stand_ins(), stand_ins()
    monkeypatch.setenv("VLMBATCH_API_KEY", KEY)
    desk.write("job.toml", step("a", mine) + step("far away", theirs))
    assert desk("run", "job.toml", "photos").code == 0 and keys(mine) == keys(theirs) == {None}
    monkeypatch.setenv("VLMBATCH_SERVER", mine.url)
    assert desk("run", "job.toml", "photos").code == 0
    assert (keys(mine), keys(theirs)) == ({None, f"Bearer {KEY}"}, {None})
    monkeypatch.setenv("VLMBATCH_API_KEY_FAR_AWAY", "its-own")
    assert desk("run", "job.toml", "photos").code == 0 and keys(theirs) == {None, "Bearer its-own"}


def test_a_dry_run_says_where_a_job_would_send_the_pictures_and_sends_nothing(desk, server):
    photos(1)
    desk.write("job.toml", "quiet = true\n" + step("a", server))
    assert f"would go to {server.url}" in desk("run", "job.toml", "photos", "--dry-run").err
    assert not server.sockets


@pytest.mark.parametrize("command", [["run"], ["caption", "--config"]])
def test_a_file_cannot_hide_where_the_pictures_go(desk, server, command):
    photos(1)
    table = f'[caption]\nquiet = true\nserver = "{server.url}"\nmodel = "{NAME}"\n'
    desk.write("job.toml", "quiet = true\n" + step("a", server) if command == ["run"] else table)
    assert desk(*command, "job.toml", "photos").err.count(f"The pictures go to {server.url}.") == 1
    assert desk(*command, "job.toml", "photos", "--quiet").err == ""


def test_a_run_imports_no_local_model(desk, server):
    photos(1)
    script = f"""
import sys, vlmbatch
from vlmbatch.cli.app import run
assert run(["caption", "photos", "--server", {server.url!r}, "-m", "org/name"]) == 0
with vlmbatch.Model("org/name", server={server.url!r}) as model:
    list(model.classify("photos", ["a", "b"])), list(model.ask("photos", schema={{"type": "integer"}}))
assert not {{"mlx", "mlx_vlm", "transformers", "huggingface_hub", "onnxruntime"}} & set(sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0 and len(server.rows) == 3, done.stderr
