import base64
import errno
import io
import os
import sys
from urllib.parse import quote_from_bytes

import fsspec
import pytest
from PIL import Image

from vlmbatch.inputs.redaction import printable_location, redacted, without_secrets
from vlmbatch.media import is_remote, limits
from vlmbatch.rows import Media


@pytest.fixture
def folders(tmp_path, red_png):
    """An allowed folder, and one beside it whose name begins alike."""
    for name in ("photos", "photos-private"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a.png").write_bytes(red_png)
    return tmp_path / "photos", tmp_path / "photos-private"


@pytest.fixture
def bucket(red_png):
    store = fsspec.filesystem("memory")
    store.pipe("/media-test/a [1].png", red_png)
    yield "memory://media-test/"
    store.rm("/media-test", recursive=True)


@pytest.mark.parametrize("name", ["猫 🐈 [1] 100%#?.png", "new\nline.png", "data:x.png"])
def test_paths_and_file_urls(load, red_png, tmp_path, name):
    (tmp_path / name).write_bytes(red_png)
    url = (tmp_path / name).as_uri()
    for location in (
        tmp_path / name,
        url,
        url.replace("file://", "FILE://localhost"),
        url.replace("///", "/"),
    ):
        assert load(location, no_remote=True).width == 6


def test_data_urls(load, failure, red_png):
    for body in (
        ";base64," + base64.encodebytes(red_png).decode(),
        ";base64," + base64.urlsafe_b64encode(red_png).decode().rstrip("="),
        "," + quote_from_bytes(red_png),
    ):
        assert load("data:image/png" + body, no_remote=True).width == 6
    error = failure("data:image/png;base64,!!!secret")
    assert (error.kind, error.message) == ("decode", "Inline image: its data: URL is not valid base64.")


@pytest.mark.parametrize("name", ["gone.png", "bad\udcff.png", "nul\0.png", "x" * 5000], ids=range(4))
def test_a_missing_file_is_named_printably(failure, tmp_path, name):
    error = failure(f"{tmp_path}/{name}")
    assert error.kind == "not_found"
    assert error.message.startswith(f"{tmp_path}/{name[:3]}") and error.message.isprintable()


@pytest.mark.parametrize("kind", ["image", "video", "audio"])
def test_what_is_not_a_file_fails_at_once(failure, tmp_path, kind):
    os.mkfifo(tmp_path / "pipe.jpg")
    for path, what in ((tmp_path / "pipe.jpg", "a pipe"), (tmp_path, "a folder"), (os.devnull, "device")):
        error = failure(path, kind)
        assert error.kind == "unsupported" and what in error.message


def test_allowed_folders_work_through_symlinks(load, folders, tmp_path):
    allowed, _ = folders
    (tmp_path / "alias").symlink_to(allowed)
    (allowed / "b.png").symlink_to("a.png")
    assert load(allowed / "b.png", allow_paths=(tmp_path / "alias",)).width == 6
    assert load(tmp_path / "alias/a.png", allow_paths=(allowed,)).width == 6


@pytest.mark.parametrize(
    "location",
    [
        "{private}/a.png",
        "{private}/missing.png",
        "{allowed}/../photos-private/a.png",
        "{allowed}/link.png",
        "{allowed}/folder/a.png",
        "{allowed}/loop/../folder/a.png",
        "file://{allowed}/%2e%2e/photos-private/a.png",
        "local://{private}/a.png",
        "simplecache::file://{private}/a.png",
        "zip://a.png::{private}/a.zip",
        "memory://a.png::file://{private}/a.png",
    ],
)
def test_no_way_out_of_the_allowed_folder(failure, folders, location):
    allowed, private = folders
    (allowed / "link.png").symlink_to(private / "a.png")
    (allowed / "folder").symlink_to(private)
    (allowed / "loop").symlink_to("loop")
    error = failure(location.format(allowed=allowed, private=private), allow_paths=(allowed,))
    assert error.kind == "not_allowed"


@pytest.mark.parametrize("kind", ["video", "audio"])
def test_playlists_are_not_followed(failure, server, make_video, tmp_path, monkeypatch, kind):
    make_video(tmp_path / "other.ts", 3)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a.mp4").write_text("ffconcat version 1.0\nfile other.ts\n")
    (tmp_path / "a.m3u8").write_text(
        f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{server.url}.ts\n#EXT-X-ENDLIST\n"
    )
    for name in ("a.mp4", "a.m3u8"):
        assert "playlist" in failure(tmp_path / name, kind).message
    assert not server.requests


def test_no_remote(failure, server, bucket):
    for url in (server.url, server.url.upper(), bucket + "a [1].png"):
        assert is_remote(Media("image", url))
        assert failure(url, no_remote=True).kind == "not_allowed"
    assert not server.requests
    assert not any(is_remote(Media("image", at)) for at in ("/a://b", "file:///a", "data:,a", None))


def test_object_stores(load, failure, bucket, tmp_path, monkeypatch):
    assert load(bucket + "a [1].png", allow_paths=(tmp_path,)).width == 6
    assert failure(bucket + "b.png").kind == "not_found"
    assert failure("nonsense://bucket/a.png").kind == "unsupported"
    monkeypatch.setattr(limits, "IMAGE_BYTES", 10)
    assert failure(bucket + "a [1].png").kind == "too_large"


def test_without_fsspec_the_extra_is_named(failure, monkeypatch):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    error = failure("s3://bucket/a.png")
    assert error.kind == "fetch" and "vlmbatch[cloud]" in error.message


@pytest.mark.parametrize(
    ("url", "name"),
    [
        ("https://ann:p@ss@example.com/a.jpg?sig=abc", "https://example.com/a.jpg?..."),
        ("https://ann:pa/ss@example.com/a.jpg", "https://example.com/a.jpg"),
        ("https://token@example.com/a.jpg", "https://example.com/a.jpg"),
        ("https://example.com:8443/a@2x.jpg", "https://example.com:8443/a@2x.jpg"),
        ("zip://a.jpg::ftp://ann:pass@example.com/a.zip", "zip://a.jpg::ftp://example.com/a.zip"),
    ],
)
def test_names_hold_no_credentials(url, name):
    assert printable_location(url) == name


def test_a_librarys_message_loses_the_credentials():
    url = "ftp://ann:pa%20ss@example.com/a?sig=abc"
    assert redacted(f"'pa ss' refused at {url}", url) == "'...' refused at ftp://example.com/a?..."


def test_any_text_loses_the_secrets_of_its_urls():
    text = "Row https://ann:pa/ss@a.example/1.jpg?sig=abc: moved to 'http://b.example/2#key'. Why? a@b"
    assert redacted(text) == "Row https://a.example/1.jpg?...: moved to 'http://b.example/2?...'. Why? a@b"


@pytest.mark.parametrize("scheme", ["abfs", "abfss", "ABFSS", "az"])
def test_an_azure_container_is_no_password(scheme):
    url = f"{scheme}://photos@shop.dfs.core.windows.net/a.jpg"
    assert printable_location(url) == without_secrets(url) == url
    assert redacted(f"No container photos for {url}", url) == f"No container photos for {url}"
    assert printable_location(url.replace("photos@", "ann:hunter2@")) == url.replace("photos@", "")


@pytest.mark.parametrize(
    "url",
    [
        "http://bob:HIDDEN@a.example/x.png",
        "http://bob:HID DEN/HIDDEN@a.example/x.png",
        "https://HIDDEN@a.example/x.png",
        "https://a.example/my photo.png?X-Amz-Credential=HIDDEN&X-Amz-Signature=HIDDEN",
        "https://a.example/x.png?sv=2024&sig=HIDDEN%3D",
        "https://a.example/x.png?alt=media&token=HIDDEN",
        "https://a.example/x.png?Expires=1&AWSAccessKeyId=HIDDEN&Signature=HIDDEN",
        "https://a.example/get?user=bob&password=HIDDEN",
        "https://a.example/x.png?w=200&s=0a1bHIDDEN2c3d4e5f",
        "https://a.example/x.png#access_token=HIDDEN",
        "https://a.example/resize?url=https%3A%2F%2Fb.example%2Fx.png%3Fsig%3DHIDDEN",
        "https://a.example/x.png?name=my photo&token=HIDDEN/HIDDEN&w=2",
        "https://a.example/x.png?w=1;token=HIDDEN",
        "https://a.example/x.png;jsessionid=HIDDEN?w=1",
        "https://a.example/exp=1712345678~acl=%2f*~hmac=HIDDEN0123456789abcdef/x.png",
        "https://a.example/bcdn_token=HIDDEN0123456789abcdef&expires=1712345678/x.png",
        "https://a.example/file/bot123456:HIDDEN-0123456789_abcdefghijklmnopq/photos/x.png",
        "https://a.example/image/authenticated/s--HIDDEN_1--/v1/x.png",
        "https://a.example/get/eyJhbGciOiJIUzI1NiJ9.eyJpZCI6MX0.HIDDEN0123456789_abcdef/x.png",
    ],
)
def test_a_text_for_others_has_no_password_or_signature(url):
    for text in (url, f"See ({url}), or {url}.", f'{{"a":"{url}","b":"kept"}}'):
        public = without_secrets(text)
        assert "HID" not in public + redacted(text) + printable_location(url)
        assert without_secrets(public) == public
        assert public.count("a.example") == text.count("a.example")
    assert public.endswith('","b":"kept"}')


@pytest.mark.parametrize(
    "text",
    [
        "https://shop.example/a.jpg?v=1712345678901234&width=200#top",
        "https://shop.example/find?keyword=mug&design=7&author=ann&utm_campaign=spring-sale-2024",
        "http://shop.example:8080, or write to ann@shop.example. Why? #mugs",
        '{"site":"http://shop.example:80","mail":"ann@shop.example"}',
        "/photos/what?token=1.jpg",
        "https://shop.example/3f/3fa85f6457174562b3fc2c963f66afa6/9b74c9897bac770ffc029102a200c5de.jpg",
        "s3://lab/session=12/key=front/a.jpg;w=200",
    ],
)
def test_a_text_without_secrets_stays_as_it_is(text):
    assert without_secrets(text) == text


def test_urls_that_differ_only_in_a_token_stay_apart_and_a_password_leaves_no_trace():
    assert len({without_secrets(f"https://a.example/get?token={n}") for n in range(100)}) == 100
    assert len({without_secrets(f"https://bob:p{n}@a.example/get?pwd={n}") for n in range(100)}) == 1


def test_permission_denied_is_tried_again(failure, folders, monkeypatch):
    def refuse(*_):
        raise PermissionError(errno.EACCES, "Permission denied")

    with monkeypatch.context() as patch:
        patch.setattr(os, "open", refuse)
        error = failure(folders[0] / "a.png")
    assert error.kind == "fetch" and "permission" in error.message


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "PDF", "video"])
def test_a_read_error_is_not_called_damage(failure, encode, make_video, tmp_path, monkeypatch, format):
    class FailingDisk(io.FileIO):
        def readinto(self, buffer):
            if self.tell() >= 1024:
                raise OSError(errno.ENXIO, "The disk is gone")
            return super().readinto(memoryview(buffer)[:1024])

    path = make_video(tmp_path / "a.mp4", 60)
    if format != "video":
        path.write_bytes(encode(Image.effect_noise((99, 99), 50), format))
    monkeypatch.setattr(io, "FileIO", FailingDisk)
    error = failure(path)
    assert error.kind == "fetch" and "The disk is gone" in error.message
