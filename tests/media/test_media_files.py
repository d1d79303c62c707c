"""Images and clips as files, bytes and URLs."""

import base64
import functools
import http.server
import io
import json
import threading

import datasets
import numpy as np
import pytest
import soundfile
import torch
import transformers
from PIL import Image, ImageOps

import hfpad
from hfpad import HfpadError, HfpadWarning, PolicyProcessor, tasks
from tests.media.test_media_rows import REPLY, USER, in_parts, rows_of
from tests.media.tiny import RATE, TALL, WIDE, conversation, proc, sound, stock_inputs, stock_processor


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def assert_gives(processor, row, item, family="qwen2_vl"):
    batch = hfpad.Collator(processor)(rows_of(processor, row))
    for name, value in stock_inputs(stock_processor(family), ([item], "what is it?", "a pear")).items():
        torch.testing.assert_close(batch[name], value, check_dtype=False)


def with_images(*cells):
    return datasets.Dataset.from_dict({"messages": [[USER, REPLY]] * len(cells), "image": list(cells)})


def test_every_way_to_point_at_an_image(tmp_path):
    (path := tmp_path / "a.png").write_bytes(content := file_of(WIDE))
    text, processor = (
        base64.b64encode(content).decode(),
        PolicyProcessor(stock_processor("qwen2_vl"), media_root=tmp_path),
    )
    for cell in (path, str(path), "a.png", '["a.png"]', path.as_uri(), content, text, {"bytes": None, "path": "a.png"}):
        assert_gives(processor, {"messages": [USER, REPLY], "images": cell}, WIDE)
    assert_gives(processor, {"messages": [USER, REPLY], "images": io.BytesIO(content)}, WIDE)
    for part in (
        {"type": "image", "path": "a.png"},
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}"}},
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": text}},
    ):
        assert_gives(processor, {"messages": in_parts(part)}, WIDE)


@pytest.mark.parametrize(("name", "cell"), [("scan", WIDE), ("pages", [WIDE]), ("img", "a.png"), ("image_1", "a.png")])
def test_images_in_a_column_that_is_not_read_are_refused(name, cell):
    data, processor = datasets.Dataset.from_dict({"messages": [[USER, REPLY]], name: [cell]}), proc("llava")
    for rows in (data, data.to_iterable_dataset()):
        with pytest.raises(HfpadError, match=f"Column '{name}' seems to hold media"):
            processor.prepare(rows, tasks.Chat())
    assert processor.prepare(data, tasks.Chat(), keep_columns=[name])["media_items"] == [[]]
    beside = datasets.Dataset.from_dict({**data[:], "image": [TALL]})
    if name == "image_1":
        with pytest.raises(HfpadError, match="Column 'image_1' seems to hold media"):
            processor.prepare(beside, tasks.Chat())
    else:
        assert processor.prepare(beside, tasks.Chat())[0]["media_items"][0]["size"] == list(TALL.size)


@pytest.mark.parametrize("cell", [WIDE, [WIDE], "pages/1.JPG", "a.wav", {"array": [0.0], "sampling_rate": 8000}])
def test_media_under_any_name_are_noticed_by_their_values(cell):
    data, chat = datasets.Dataset.from_dict({"x": [cell]}), {"messages": [USER, REPLY]}
    for rows in (data.map(lambda _: chat), data.to_iterable_dataset().map(lambda _: chat)):
        with pytest.raises(HfpadError, match="Column 'x' seems to hold media"):
            next(iter(proc("llava").prepare(rows, tasks.Chat())))


def test_a_column_beside_parts_that_hold_their_images_is_only_left_out(tmp_path):
    WIDE.save(path := str(tmp_path / "a.png"))
    data = datasets.Dataset.from_dict({"messages": [conversation([], "what?", "that")], "file_name": ["a.png"]})
    messages = [{**USER, "content": [{"type": "image", "path": path}]}, data[0]["messages"][1]]
    rows = proc("llava").prepare(datasets.Dataset.from_dict({**data[:], "messages": [messages]}), tasks.Chat())
    assert (rows[0]["media_items"][0]["path"], hfpad.Ledger.of(rows).columns_left_out) == (path, ("file_name",))


def test_a_task_of_plain_text_and_a_mode_of_datasets_are_refused():
    with pytest.raises(HfpadError, match="This task reads only text"):
        proc("llava").prepare(datasets.Dataset.from_dict({"text": ["A pear."], "image": [WIDE]}), tasks.CausalLM())
    with pytest.raises(HfpadError, match="Column 'image' has mode='L'"):
        proc("llava").prepare(with_images(WIDE).cast_column("image", datasets.Image(mode="L")), tasks.Chat())


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this release of datasets cannot store mixed values")
def test_a_file_whose_image_is_now_a_path_and_now_a_list(tmp_path):
    WIDE.save(tmp_path / "a.png")
    records = [{"messages": [USER, REPLY], "image": cell} for cell in ("a.png", ["a.png", "a.png"], None)]
    (tmp_path / "data.json").write_text(json.dumps(records))
    processor = PolicyProcessor(stock_processor("llava"), media_root=tmp_path)
    rows = processor.prepare(hfpad.read_dataset(tmp_path / "data.json"), tasks.Chat())
    assert [*map(len, rows["media_items"])] == [1, 2, 0]


def test_a_file_on_disk_is_stored_as_its_path(tmp_path):
    TALL.save(path := tmp_path / "a.png")
    [[item]] = proc("llava").prepare(with_images(str(path)), tasks.Chat())["media_items"]
    assert (item["path"], item["content"], item["size"]) == (str(path), None, [24, 40])


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", [1, 3, 6])
def test_exif_rotation_decides_the_size_and_the_pixels(kind, orientation):
    (exif := Image.Exif())[0x0112] = orientation
    content = file_of(WIDE, kind, exif=exif)
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content)))
    assert upright.size == (WIDE.size[::-1] if orientation == 6 else WIDE.size)
    assert_gives(proc("idefics3"), {"messages": [USER, REPLY], "image": content}, upright, "idefics3")


@pytest.mark.parametrize("mode", ["L", "P", "RGBA", "CMYK", "I;16"])
def test_any_mode_gives_three_channels(mode):
    gray = np.asarray(WIDE.convert("L"))
    image = Image.fromarray(gray.astype(np.uint16) << 8) if mode == "I;16" else WIDE.convert(mode)
    row = {"messages": [USER, REPLY], "image": file_of(image, "TIFF")}
    assert_gives(proc("qwen2_vl"), row, Image.fromarray(gray) if mode == "I;16" else image)


@pytest.mark.parametrize(
    "content",
    [None, b"", b"<html>404</html>", *(file_of(WIDE, kind)[:-200] for kind in ("PNG", "JPEG", "WEBP", "BMP"))],
    ids=["missing", "empty", "html", "png", "jpeg", "webp", "bmp"],
)
def test_a_missing_or_damaged_file_names_its_row(tmp_path, content):
    WIDE.save(good := tmp_path / "good.png")
    if content is not None:
        (tmp_path / "bad.img").write_bytes(content)
    with pytest.raises(HfpadError, match=r"Row 1 .* in column 'image' the image .*bad.img', which cannot be read"):
        proc("llava").prepare(with_images(str(good), str(tmp_path / "bad.img")), tasks.Chat())


def test_a_file_that_changes_is_noticed_by_the_collator_and_by_the_cache(tmp_path):
    WIDE.save(path := tmp_path / "a.png")
    with_images(str(tmp_path / "b.png"), str(path)).save_to_disk(tmp_path / "data")
    data, processor = datasets.load_from_disk(tmp_path / "data"), proc("qwen2_vl")
    with pytest.warns(HfpadWarning, match="1 row skipped"):
        processor.prepare(data, tasks.Chat(), on_invalid="skip")
    WIDE.save(tmp_path / "b.png")
    rows = processor.prepare(data, tasks.Chat(), on_invalid="skip")
    assert len(rows) == 2

    TALL.save(path)
    with pytest.raises(HfpadError, match=r"Row 1 .* size was \(64, 16\) .* is \(24, 40\) now"):
        list(hfpad.make_loader(rows, processor, batch_size=1))
    again = processor.prepare(data, tasks.Chat(), on_invalid="skip")
    assert [items[0]["size"] for items in again["media_items"]] == [[64, 16], [24, 40]]


def test_a_url_is_fetched_only_when_asked_and_only_once(tmp_path):
    WIDE.save(tmp_path / "a.png")
    asked = []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *args):
            asked.append(self.path)

    with http.server.HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        row = {"messages": in_parts({"type": "image", "url": f"http://127.0.0.1:{server.server_port}/a.png"})}
        with pytest.raises(HfpadError, match=r"Row 0 .* fetch_urls=True"):
            rows_of(proc("qwen2_vl"), row)
        assert asked == []
        assert_gives(PolicyProcessor(stock_processor("qwen2_vl"), fetch_urls=True), row, WIDE)
        server.shutdown()
    assert asked == ["/a.png"]


@pytest.mark.parametrize(("name", "rate", "channels"), [("a.wav", RATE, 1), ("a.flac", 44_100, 2), ("a.ogg", 8_000, 1)])
def test_a_clip_is_read_as_transformers_reads_it(tmp_path, name, rate, channels):
    soundfile.write(path := tmp_path / name, sound(1).reshape(-1, channels), rate)
    try:
        expected = transformers.audio_utils.load_audio(str(path), RATE)
    except ImportError:
        pytest.skip("this release of transformers reads audio with librosa")
    assert_gives(proc("qwen2_audio"), {"messages": [USER, REPLY], "audio": str(path)}, expected, "qwen2_audio")


def test_every_way_to_give_samples():
    pcm = (sound(0.4) * 2**15).astype(np.int16)
    samples = pcm.astype(np.float32) / 2**15
    for cell in (samples, [samples], pcm, torch.tensor(samples), {"array": samples.tolist(), "sampling_rate": RATE}):
        assert_gives(proc("qwen2_audio"), {"messages": [USER, REPLY], "audios": cell}, samples, "qwen2_audio")
    [[item]] = rows_of(
        proc("qwen2_audio"), {"messages": [USER, REPLY], "audio": {"array": pcm, "sampling_rate": 8000}}
    )["media_items"]
    assert item["size"] == [2 * len(pcm)]


@pytest.mark.parametrize(
    "row",
    [
        {"audio": {"array": [0.1] * 4000, "sample_rate": 8000}},
        {"audio": [0.1] * 4000, "sampling_rate": 8000},
        {"audio": [[0.1] * 4000] * 2, "sr": 8000},
        {"audios": [{"array": [0.1] * 4000, "sampling_rate": 8000}], "sampling_rate": 44100},
        {"messages": in_parts({"type": "audio", "audio": np.full(4000, 0.1), "sampling_rate": 8000})},
    ],
    ids=["record", "column", "stereo", "both", "part"],
)
def test_a_sampling_rate_counts_wherever_it_is_stated(row):
    [[item]] = rows_of(proc("qwen2_audio"), {"messages": [USER, REPLY], **row})["media_items"]
    assert item["size"] == [RATE // 2]


def test_a_clip_that_the_processor_would_cut_is_refused():
    rows = [{"messages": conversation([sound(seconds)], "who?", "Ida", inline=True)} for seconds in (2, 2.5)]
    with pytest.raises(HfpadError, match=r"Row 1 .* 2.5 seconds, whose end Qwen2AudioProcessor would cut off"):
        rows_of(proc("qwen2_audio"), *rows)
    assert len(rows_of(proc("audioflamingo3"), *rows)["input_ids"]) == 2  # It takes a long clip in windows.
