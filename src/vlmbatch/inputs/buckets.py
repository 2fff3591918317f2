"""The media under a prefix or a glob in a cloud bucket, listed as a folder is."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from vlmbatch.errors import VlmbatchError, describe
from vlmbatch.inputs.files import Source, expand_braces, has_wildcard, is_left_out, matches_glob, wanted_kinds
from vlmbatch.inputs.left_out import kind_left_out
from vlmbatch.inputs.names import (
    BUCKET_SCHEMES,
    KINDS,
    extension,
    format_extension,
    is_url,
    kind_of,
    scheme_of,
    shown,
    url_path,
)
from vlmbatch.inputs.readers import MANIFESTS
from vlmbatch.inputs.redaction import printable_location
from vlmbatch.inputs.table import digest
from vlmbatch.options import InputOptions
from vlmbatch.rows import Media, Row

# What S3, GCS, Azure and the Hub say of an object that changes with its content, the most telling first.
_VERSION_KEYS = ("ETag", "md5Hash", "etag", "blob_id", "LastModified", "mtime", "created")


class BucketSource(Source):
    """Ids are relative to a prefix, and are whole URLs for a glob. It is listed once, at the start."""

    def __init__(self, url: str, options: InputOptions) -> None:
        super().__init__()
        parts = url.rstrip("/").split("/")
        is_glob = "*" in url
        fixed = next(at for at, part in enumerate(parts) if has_wildcard(part)) if is_glob else len(parts)
        self._base, pattern = "/".join(parts[:fixed]) + "/", parts[fixed:]
        if fixed < 3:
            raise VlmbatchError(
                f"{printable_location(url)} has a wildcard in the bucket's name; name one bucket."
            )
        self._prefix = self._base if is_glob else ""
        self._kinds = wanted_kinds(options)
        if is_glob and extension(url) in KINDS:
            self._kinds[extension(url)] = kind_of(extension(url), options.media)
        self._objects: list[tuple[str, str]] = []  # names and stamps
        for name, facts in _list(self._base):
            folders, ending = name.split("/"), extension(name)
            # A glob may match a folder, and then takes what is in it.
            if is_glob and not any(matches_glob(folders[: at + 1], pattern) for at in range(len(folders))):
                continue
            is_hidden = is_left_out(name)
            # A transport stream is whole packets, and TypeScript is not.
            is_media = ending != "ts" or facts["size"] % 188 == 0
            if is_media and ending in self._kinds and not is_hidden:
                version = next((facts[key] for key in _VERSION_KEYS if facts.get(key)), "")
                self._objects.append((name, digest(f"{facts['size']}:{version}")))
                self.has_video |= self._kinds[ending] == "video"
            else:
                self.left_out[kind_left_out(name, is_hidden, is_media)] += 1

    def rows(self) -> Iterator[Row]:
        scope = shown(self._base.rstrip("/"))
        for name, stamp in self._objects:
            url = self._base + name
            media = Media(self._kinds[extension(name)], url)
            yield Row(shown(self._prefix + name), shown(url), (media,), scope=scope, stamp=stamp)

    def count(self) -> int:
        return len(self._objects)


def is_bucket_listing(url: str) -> bool:
    """Tell a prefix or a glob in a bucket from the URL of one object, which has a known extension."""
    if (
        not is_url(url)
        or scheme_of(url) not in BUCKET_SCHEMES
        or format_extension(url_path(url)) in MANIFESTS
    ):
        return False
    is_bucket = url.count("/") < 3
    return is_bucket or "*" in url or next(expand_braces(url)) != url or extension(url_path(url)) not in KINDS


def is_object(url: str) -> bool:
    """Ask the bucket whether a name with no extension is one object, and not a prefix."""
    if "*" in url or url.endswith("/") or url.count("/") < 3:
        return False
    with _filesystem(url) as (filesystem, path):
        return bool(filesystem.isfile(path))


def _list(prefix: str) -> list[tuple[str, dict[str, Any]]]:
    """Return every object under a prefix, in the order of a folder's walk. A partial listing is an error."""
    with _filesystem(prefix) as (filesystem, root):
        found = filesystem.find(root, detail=True)
    root = root.rstrip("/") + "/"
    # A key that ends with a slash is the mark that a console leaves for a folder.
    keys = (key for key in found if key.startswith(root) and not key.endswith("/"))
    return [(key[len(root) :], found[key]) for key in sorted(keys, key=lambda key: key.split("/"))]


@contextmanager
def _filesystem(url: str) -> Iterator[tuple[Any, str]]:
    name, scheme = printable_location(url), scheme_of(url)
    try:
        import fsspec

        # A cached listing would go stale in a process that runs twice.
        yield fsspec.core.url_to_fs(scheme + url[len(scheme) :], use_listings_cache=False)
    except ImportError as error:
        raise VlmbatchError(
            f"Cannot list {name} without an fsspec driver; 'vlmbatch[cloud]' has those for S3, GCS and Azure."
        ) from error
    except Exception as error:  # each driver has its own, for credentials and for the network
        raise VlmbatchError(f"Cannot list {name}: {describe(error)}.") from error
