"""Small results files and media with known content, for the tests of exports and of the pages."""

import json
from contextlib import closing

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

from vlmbatch.inputs.names import stamp_of
from vlmbatch.results.crops import EACH
from vlmbatch.results.schema import BOXES
from vlmbatch.results.steps import PLACE, PLACE_COLUMNS, STATUS
from vlmbatch.review.export import ExportOptions, export_results
from vlmbatch.rows import Media
from vlmbatch.store.identity import content_of
from vlmbatch.store.journal import result_rows, schema_text
from vlmbatch.store.reader import open_results
from vlmbatch.store.settings import Settings, StepSettings
from vlmbatch.store.store import Store

RED = (20, 10, 60, 40)  # where `photo` has its red patch, once upright
SIZE = {"width": 160, "height": 100}
FAILED = {"error": "It broke.", "error_kind": "model"}
_STORED = {
    2: "FLIP_LEFT_RIGHT",
    3: "ROTATE_180",
    4: "FLIP_TOP_BOTTOM",
    5: "TRANSPOSE",
    6: "ROTATE_90",
    7: "TRANSVERSE",
    8: "ROTATE_270",
}


def photo(path, orientation=1, format=None):
    image = Image.new("RGB", (160, 100), "blue")
    image.paste("red", RED)
    exif = Image.Exif()
    if orientation != 1:
        image = image.transpose(Image.Transpose[_STORED[orientation]])
        exif[274] = orientation
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, format, exif=exif)
    return path


def video(path):
    """Four seconds at 5 frames a second. The red patch is there only at 1.0 s."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream(
            "libvpx" if path.suffix == ".webm" else "libx264", 5, width=160, height=100
        )
        if path.suffix == ".webm":  # a browser that falls behind skips to the next key frame, or to the end
            stream.codec_context.gop_size = 1
        for number in range(20):
            image = Image.new("RGB", (160, 100), "blue")
            if number == 5:
                image.paste("red", RED)
            container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
    return path


def red_patch(image):
    """Its corners to the nearest 10 pixels, or None."""
    pixels = np.asarray(image.convert("RGB")).astype(int)
    ys, xs = np.nonzero(pixels[..., 0] - pixels[..., 2] > 60)
    return tuple(int(round(v, -1)) for v in (xs.min(), ys.min(), xs.max(), ys.max())) if len(xs) else None


def motion_photo(path):
    """A phone's JPEG, with its date in EXIF and a video after its end marker."""
    exif = Image.Exif()
    exif[306] = "2024:05:01 10:00:00"
    Image.open(photo(path)).save(path, exif=exif)
    path.write_bytes(path.read_bytes() + b"\0\0\0\x18ftypmp42" + bytes(range(256)) * 20)
    return path


def box(label, corners=RED, score=None, time=None):
    return {
        "label": label,
        **dict(zip(("x1", "y1", "x2", "y2"), corners, strict=True)),
        "score": score,
        "time": time,
    }


def row(path, id=None, **columns):
    return {"id": id or path.name, "source": path and str(path), "error": None, "error_kind": None} | columns


def save(path, rows, settings=None):
    names = dict.fromkeys(name for each in rows for name in each)
    rows = [names | each for each in rows]
    if path.suffix == ".parquet":
        about = {"vlmbatch": json.dumps({"format": 1, "settings": settings})}
        pq.write_table(pa.Table.from_pylist(rows).replace_schema_metadata(about), path)
    else:
        path.write_text("".join(json.dumps(each) + "\n" for each in rows))
    return path


def export(results, format, output=None, **options):
    """What the user is told."""
    return "\n".join(export_results(open_results(results), format, ExportOptions(output, **options)).lines())


def job(path, rows, **steps):
    """Results as `vlmbatch run` writes them. Each step is its task's name, or its settings."""
    steps = {name: {"task": step} if isinstance(step, str) else step for name, step in steps.items()}
    return save(path, rows, {"task": "run", "steps": steps})


def scored(**scores):
    return [{"label": label, "score": score} for label, score in scores.items()]


def files_in(folder):
    paths = (
        path
        for path in folder.rglob("*")
        if not path.is_dir() and not path.name.endswith(("-export", ".exports", ".sheets"))
    )
    return sorted(str(path.relative_to(folder)) for path in paths)


def journaled(path, rows, **steps):
    """Results with a journal, as a run leaves them, of rows that no toy model could give.

    Each step is its recorded settings, and one named `plain` stands for a plain command.
    """
    steps = {name.removeprefix("plain"): values for name, values in steps.items()}
    settings = Settings({}, {name: StepSettings(values, {}, True) for name, values in steps.items()})
    columns, table = (
        settings.columns,
        pa.Table.from_pylist([{name: None for one in rows for name in one} | one for one in rows]),
    )
    with closing(Store(path, settings)) as store:
        fields = {field.name: field for field in table.schema}
        store.declare(PLACE, [field for name, field in fields.items() if name in PLACE_COLUMNS])
        for step in columns.steps:
            own = {name: field for name, field in step.own(fields).items() if name not in STATUS}
            if step.crops:
                own = {
                    name.removeprefix(EACH): one.with_type(one.type.value_type) for name, one in own.items()
                }
            store.declare(
                step.name,
                [
                    field.with_name(name).with_type(BOXES if name == "boxes" else field.type)
                    for name, field in own.items()
                ],
            )
        number = store.columns_number(schema_text([]), False)
        for position, one in enumerate(rows):
            part, stamp = columns.part(one), stamp_of(one["source"] or "")
            content = content_of([Media("image", one["source"])], stamp)
            known = (
                one["id"],
                one["source"],
                "",
                stamp,
                "",
                "",
                number,
                0,
                columns.error_kinds([part]),
                content,
            )
            with store.lock:
                store.put(store.place(position, None, False, False), known, list(result_rows(part, {})))
        with store.finishing({"count": len(rows)}, True):
            pass
    return path
