"""Images as people have them: each shape of row gives the same tokens, and a bad image stops with its row."""

import base64
import csv
import io
import os
import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import datasets
import numpy as np
import pytest
from PIL import Image

import looptrain
from looptrain import InputError
from looptrain.batching.plan import Plan
from looptrain.config.load import with_settings
from looptrain.data.prepare import prepare_data
from looptrain.data.render.processor import load_processor
from looptrain.storage import images
from looptrain.storage.tables import save_rows
from tests.data.bench import examples, targets
from tests.images.families import FAMILIES, chat, picture

ASKED, TOLD = "What is it?", "A pier."
PAIR = {"prompt": ASKED, "completion": TOLD}


def prepared(config, changes=None):
    return prepare_data(with_settings(config, changes or {}), config.model.name, 512)


def contents(data):
    return [(each.content_ids.tolist(), each.is_target.tolist()) for each in examples(data.train)]


def with_part(part, **more):
    question = {"role": "user", "content": [part, {"type": "text", "text": ASKED}]}
    return {"messages": [question, {"role": "assistant", "content": TOLD}], **more}


def shapes(encoded):
    turns = [{"from": "human", "value": f"<image>\n{ASKED}"}, {"from": "gpt", "value": TOLD}]
    plain = chat(ASKED, TOLD)
    return [
        with_part({"type": "image"}, images=["a.png"]),
        with_part({"type": "image", "text": None, "index": 0}, image="a.png"),
        with_part({"type": "image", "url": "a.png"}),
        with_part({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{encoded}"}}),
        with_part(
            {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded}}
        ),
        with_part({"inline_data": {"mime_type": "image/png", "data": encoded}}),
        {"messages": plain, "images": ["a.png"]},
        {"messages": [plain[0] | {"images": [encoded]}, plain[1]]},
        {"conversations": turns, "image": "a.png"},
        {"instruction": f"<image>{ASKED}", "output": TOLD, "images": ["a.png"]},
        {"prompt": plain[:1], "completion": plain[1:], "image": "a.png"},
        PAIR | {"photo": ".\\a.png"},
        PAIR | {"file_name": "Screenshot at 10 in the morning.png"},
        PAIR | {"logo": "a.png"},
    ]


def test_every_shape_of_row_gives_the_same_example(image_run, tmp_path):
    expected = contents(prepared(image_run(rows=[{"messages": chat(["a.png", ASKED], TOLD)}])))
    content = (tmp_path / "a.png").read_bytes()
    (tmp_path / "Screenshot at 10 in the morning.png").write_bytes(content)
    for row in shapes(base64.b64encode(content).decode()):
        assert contents(prepared(image_run(rows=[row]))) == expected, row

    table = datasets.Dataset.from_list([PAIR | {"image": {"bytes": content, "path": "gone.png"}}])
    table = table.cast_column("image", datasets.Image())
    table.to_parquet(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "saved")
    (tmp_path / "folder").mkdir()
    shutil.copy(tmp_path / "a.png", tmp_path / "folder/1.png")
    with (tmp_path / "folder/metadata.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["file_name", "question", "answer"], ["1.png", ASKED, TOLD]])
    for name in "rows.parquet", "saved", "folder":
        assert contents(prepared(image_run(), {"data.path": str(tmp_path / name)})) == expected, name


def test_a_folder_for_each_class_and_captions_beside_pictures(image_run, tmp_path):
    for seed, name in enumerate(["Training/cat/1", "Training/dog/1", "test/cat/1"]):
        (file := tmp_path / "pets" / f"{name}.png").parent.mkdir(parents=True)
        picture(seed).save(file)
    (tmp_path / "pets/Training/dog/up").symlink_to("..")

    def answers(changes):
        data = prepared(image_run(), changes)
        return [
            data.tokenizer.decode(each.input_ids[each.images[0].end + 1 :]) for each in examples(data.train)
        ]

    pets, reply = (
        {"data.path": str(tmp_path / "pets")},
        "<|im_end|>\n<|im_start|>assistant\n{}<|im_end|>".format,
    )
    assert answers(pets) == [reply("cat"), reply("dog")]
    assert answers(pets | {"data.prompt": "Who?", "data.split": "test"}) == ["Who?" + reply("cat")]
    (tmp_path / "pets/Training/dog").rename(tmp_path / "pets/Training/fox")
    assert answers(pets)[1] == reply("fox")
    (tmp_path / "pets/test/cat/1.txt").write_text("A cat.\n")
    assert answers({"data.path": str(tmp_path / "pets/test/cat")}) == [reply("A cat.")]


def test_classes_get_their_names_and_a_question_is_never_left_out(image_run, tmp_path):
    table = datasets.Dataset.from_list([{"img": picture(0), "label": 1}])
    table = table.cast_column("label", datasets.ClassLabel(names=["cat", "dog"]))
    table.to_parquet(tmp_path / "rows.parquet")
    table.save_to_disk(tmp_path / "saved")
    for path in tmp_path / "rows.parquet", tmp_path / "saved", save_rows(table):
        assert targets(prepared(image_run(), {"data.path": str(path)})) == ["dog<|im_end|>"]
    with pytest.raises(InputError, match='would lose "frage"'):
        prepared(image_run(rows=[{"image": "a.png", "frage": "Farbe?", "answer": "Rot"}]))


def test_rows_of_text_may_outnumber_those_with_images_and_may_mention_the_token(image_run):
    rows = [{"prompt": f"Is <image> tag {n}?", "completion": "An <image>."} for n in range(3)]
    data = prepared(image_run(rows=[*rows, PAIR | {"shot": "a.png"}]))
    assert [len(each.images) for each in examples(data.train)] == [0, 0, 0, 1]
    assert not any(data.processor.placeholder_id in each.input_ids for each in examples(data.train)[:3])


def test_pictures_from_python(image_run, tmp_path):
    tables = {"model": {"name": image_run().model.name}, "data": {"eval_size": 0}}
    rows = [PAIR | {"scan": picture(seed)} for seed in (0, 1, 0)]
    for given in rows, datasets.Dataset.from_list(rows):
        found = [
            each.images[0].image
            for each in examples(prepared(looptrain.build_config(tables, data=given)).train)
        ]
        assert found[0] == found[2] != found[1]
        assert images.decode(open(found[1].path, "rb").read()).tobytes() == picture(1).tobytes()  # noqa: SIM115


def saved(image, format="PNG", **options):
    image.save(stream := io.BytesIO(), format, **options)
    return stream.getvalue()


def test_an_image_comes_out_as_a_viewer_shows_it():
    def corner(content):
        return images.decode(content).getpixel((0, 0))

    exif = Image.Exif()
    exif[0x0112] = 6  # stored on its side
    upright = picture(0, (8, 4))
    assert images.decode(saved(upright.rotate(90, expand=True), exif=exif)).tobytes() == upright.tobytes()
    assert corner(saved(Image.new("RGBA", (4, 4), (0, 0, 0, 0)))) == (255, 255, 255)
    assert corner(saved(Image.new("LA", (4, 4), (0, 128)))) == (127, 127, 127)
    palette = Image.new("P", (4, 4), 1)
    palette.putpalette([0, 0, 0, 200, 10, 20])
    assert (corner(saved(palette)), corner(saved(palette, transparency=1))) == (
        (200, 10, 20),
        (255, 255, 255),
    )
    assert corner(saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", quality=100)) == (0, 255, 255)
    for format in "PNG", "TIFF":
        assert corner(saved(Image.fromarray(np.full((4, 4), 100 * 257, np.uint16)), format)) == (
            100,
            100,
            100,
        )


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PAIR | {"image": "gone.png"}, "gone.png is not there"),
        (PAIR | {"image": "cut.png"}, "cut.png is damaged"),
        (PAIR | {"image": "words.png"}, "words.png is none of JPEG"),
        (PAIR | {"image": "huge.png"}, "huge.png has more than the limit of 80 megapixels"),
        (PAIR | {"image": "film.gif"}, "film.gif has several frames"),
        (
            PAIR | {"image": "https://me:word@example.invalid/a.png?key=1"},
            " example.invalid/a.png is on the web",
        ),
        (
            PAIR | {"prompt": "<image>\nWhat?", "image": None},
            r"images \(0\) is not that of its <image> .*\(1\)",
        ),
        (
            PAIR | {"prompt": "<image><image>", "image": "a.png"},
            r"images \(1\) is not that of its <image> .*\(2\)",
        ),
        (PAIR | {"prompt": "What is in <image> ?", "image": []}, r"images \(0\) is not"),
        (PAIR | {"completion": chat("?", ["a.png"])[1:]}, "not the user's has an image"),
    ],
)
def test_a_bad_image_stops_with_its_row(image_run, tmp_path, row, message):
    (tmp_path / "cut.png").write_bytes((tmp_path / "a.png").read_bytes()[:-60])
    (tmp_path / "words.png").write_text("Not found")
    picture(0).save(tmp_path / "film.gif", save_all=True, append_images=[picture(1)])
    if "huge" in message:
        Image.new("1", (9000, 9000)).save(tmp_path / "huge.png")
    config = image_run(rows=[PAIR | {"image": "a.png"}, row])
    with pytest.raises(InputError, match=f"run.jsonl, line 2: .*{message}"):
        prepared(config)
    assert len(prepared(config, {"data.bad_rows": "skip"}).train) == 1


def test_a_url_is_fetched_only_if_asked(image_run, tmp_path):
    expected = contents(prepared(image_run(rows=[PAIR | {"image": "a.png"}])))
    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)
    ) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        config = image_run(rows=[PAIR | {"image": f"http://127.0.0.1:{server.server_port}/a.png"}])
        assert contents(prepared(config, {"data.fetch_urls": True})) == expected
        server.shutdown()


def test_a_changed_or_restored_image_is_noticed_and_a_moved_one_is_the_same(image_run, tmp_path):
    config = image_run(rows=[PAIR | {"image": "a.png"}, PAIR | {"image": "late.png"}])
    skipping = {"data.bad_rows": "skip"}
    first = prepared(config, skipping).fingerprint
    shutil.copytree(tmp_path, moved := tmp_path.with_name(f"{tmp_path.name}-moved"))
    stat = (tmp_path / "a.png").stat()
    shutil.copyfile(tmp_path / "b.png", tmp_path / "a.png")
    os.utime(tmp_path / "a.png", ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert prepared(config, skipping).fingerprint != first
    assert prepared(config, skipping | {"data.path": str(moved / "run.jsonl")}).fingerprint == first
    picture(5).save(tmp_path / "late.png")
    assert len(prepared(config, skipping).train) == 2


def test_a_row_is_cut_before_an_image_and_never_inside_it(image_run):
    config = image_run(
        "gemma3", rows=[{"messages": chat(["a.png", "One?"], "Yes.", ["b.png", "Two?"], "No.")}]
    )
    [whole] = examples(prepared(config).train)
    changes = {"data.max_length": whole.images[1].start + 3, "data.train_on": "all"}
    [cut] = examples(prepared(config, changes).train)
    assert (len(cut), cut.images) == (whole.images[1].start, whole.images[:1])
    assert not cut.is_target[cut.images[0].start : cut.images[0].end].any()


@pytest.mark.parametrize(
    ("sides", "limit", "tiles"),
    [
        ([8, 32], "auto", [1, 1]),
        ([8, 64], "auto", [1, 5]),
        ([200, 300], "auto", [10, 10]),
        ([8, 8], 20, [5, 5]),
    ],
)
def test_auto_enlarges_no_picture_into_more_tiles(image_run, tmp_path, sides, limit, tiles):
    for name, side in zip("ab", sides, strict=True):
        picture(side, (side, side)).save(tmp_path / f"{name}.png")
    config = image_run(rows=[PAIR | {"image": "a.png"}, PAIR | {"image": "b.png"}])
    data = prepared(config, {"images.max_tokens": limit})
    assert [each.images[0].image.tokens for each in examples(data.train)] == [4 * count for count in tiles]


@pytest.mark.parametrize("family", FAMILIES)
def test_max_tokens_holds_for_a_large_picture(seeing_model, family):
    limit = 100 if family == "gemma4" else 20
    own = load_processor(str(seeing_model(family)), None, limit)
    assert limit / 2 < own.with_settings(own.fitted_settings()).text_for((400, 400))[1] <= limit


def test_images_are_held_out_whole_and_their_rows_share_a_step(image_run, tmp_path):
    for seed in range(12):
        picture(seed).save(tmp_path / f"{seed}.png")
    rows = [{"prompt": f"Q{n}", "completion": "A", "images": [f"{n % 12}.png"]} for n in range(96)]
    rows.append(PAIR | {"images": ["0.png", "1.png"]})
    config = with_settings(image_run(rows=rows), {"data.eval_size": 24, "train.global_batch_size": 16})
    for seed in range(3):
        data = prepared(config, {"train.seed": seed})
        assert 16 <= len(data.eval) <= 25 and not np.intersect1d(data.train.images(), data.eval.images()).size

    def images_in_steps(changes):
        plan = Plan(data := prepared(config, changes), config.train)
        steps = [plan.rows(number) for number in range(1, plan.steps_per_epoch + 1)]
        assert sorted(sum(steps, [])) == list(range(len(data.train)))
        return [len(data.train.only(step).images()) for step in steps]

    assert max(images_in_steps({})) <= 6 < np.median(images_in_steps({"images.rows_together": 1}))
