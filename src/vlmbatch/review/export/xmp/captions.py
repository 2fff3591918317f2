"""Tells a person's caption from the text that a camera or a program puts into every photo."""

import re

from vlmbatch.inputs.names import KINDS, extension

_MAKERS = (
    "agfa agfaphoto benq canon casio dji exilim finepix fujifilm gopro hp kenox kodak konica leica lumix "
    "minolta nikon olympus panasonic pentax polaroid ricoh samsung sanyo sony vivitar"
)
_DEVICE_WORDS = ("camera", "cam", "dsc", "digital", "digimax", "jpeg", "exif")
_FILLERS = (
    "co corp corporation game image imaging inc ltd photo picture pictures scouting still trail video vluu"
)
_STAMPS = re.compile(
    r"default|untitled|unknown|none|null|screenshot|binary comment|my beautiful picture|user comments?"
    r"|(created|processed|edited|captured|scanned|written) (with|by) (the )?"
    r"(gimp|vsco|vscocam|snapseed|picsart|camscanner|adobe|photoshop|rookie|moldiv|prequel)\b.*"
    r"|lead technologies.*|creator: gd-jpeg.*"
    r"|(_?(img|dsc|pxl|pict|mvi|gopr|dji|imag)[a-z]?[-_ ]?\d{3,}[\w-]*)"  # a file's name
    r"|(\w:)?\\?(\w+\\)+[\w.~]*|/?(dcim|sdcard|storage|mnt|media|data)/\S*"  # a path
    r"|\{\s*\".*|<\?xml.*|[\da-f-]{24,}|[a-z\d+/]{22,}=+"  # data
    r"|(?=[\w-]+ ?[:=])(?=.*(;|,[a-z]))(?=(?>.*?[:=] ?\(?-?\d){2})([^:=]*[:=]){3}.*",  # a list of settings
    re.IGNORECASE | re.DOTALL,
)
# The modes of Huawei's, Honor's and Oppo's phones.
_PHONE_MODE = re.compile(
    r"(btf|btr|cof|dav|dig|edf|fbt|hdr|hdrpl|mde|mmexport\d*|nfd|nor|oplus|ozedf|oznor|ptr|qrf|rbsh|rbt|rhdr|rpt"
    r"|sdr|smart|vivi)(_\w+|[A-Z]\w*)?"
)


def is_caption(text: str, camera: str = "") -> bool:
    """`camera` is the photo's make and model. In doubt the text counts as a person's, and so is kept."""
    text = text.strip("\0 \t\r\n")
    words = re.findall(r"[^\W_]+", text)
    if not text.strip("-_.?* ") or _STAMPS.fullmatch(text) or _PHONE_MODE.fullmatch(text):
        return False
    if " " not in text and "." in text and extension(text) in KINDS:
        return False
    names = {*_MAKERS.split(), *re.findall(r"[^\W\d_][^\W_]*", camera.lower())}
    if text.isalpha() and not text.isupper():  # such as `Apple`, also on an iPhone's photo
        return True
    if not any(word.lower() in names or word.lower() in _DEVICE_WORDS for word in words):
        return True
    known = {*names, *_DEVICE_WORDS, *_FILLERS.split()}
    others = [word for word in words if word.lower() not in known and not re.search(r"\d", word)]
    # A maker that we do not know, as in MOULTRIE DIGITAL GAME CAMERA.
    is_new_maker = others == words[:1] and words[0].isupper() and len(words[0]) > 3
    is_stamp = is_new_maker and {"digital", "dsc", "trail", "game"} & {word.lower() for word in words}
    return bool(others) and not is_stamp
