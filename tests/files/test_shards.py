"""Folders, globs and several files as one input."""

import csv
import json
import re
import shutil
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from jitney.files.inputs import Format, InputFile
from jitney.files.outputs import check_output, open_output
from jitney.files.prompts import Template
from jitney.files.rows import BadFile, BadRow

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"


def lay_out(files):
    """A list stands for a table with those texts."""
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list) and name.endswith(".parquet"):
            pq.write_table(pa.table({"text": pa.array(content, pa.string())}), name)
        elif isinstance(content, list):
            Path(name).write_text("".join(json.dumps({"text": one}) + "\n" for one in content))
        else:
            Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def rows_of(*locations, **options):
    with InputFile(locations, **options).rows() as rows:
        return list(rows)


def table_of(*locations, **options):
    return [(r.file, r.line, r.value) for r in rows_of(*locations, column="text", **options)]


def test_a_table_that_spark_wrote_is_its_shards_in_order():
    shards = {"day=2/p-0.parquet": ["c"], "day=1/p-1.parquet": ["a", "b"], "day=1/p-0.parquet": []}
    others = {"_SUCCESS": "", ".p-0.crc": "x", "_temporary/0/p-0.parquet": ["half done"]}
    lay_out({f"t.parquet/{name}": content for name, content in (shards | others).items()})
    assert table_of("t.parquet") == [
        ("day=1/p-1.parquet", 1, "a"),
        ("day=1/p-1.parquet", 2, "b"),
        ("day=2/p-0.parquet", 1, "c"),
    ]


def test_shards_are_not_sent_whole_for_lack_of_a_column():
    lay_out({"in/_SUCCESS": "", "in/p-0.parquet": ["a"]})
    with pytest.raises(BadFile, match="name the column"):
        rows_of("in")


def test_what_hugging_face_puts_beside_the_shards_is_passed_over():
    lay_out({"d/README.md": "# Card", "d/dataset_infos.json": "{}", "d/data/0.parquet": ["a"]})
    assert table_of("d") == [(None, 1, "a")]


def test_a_saved_dataset_is_read_without_the_cache_that_a_map_has_left_in_it():
    import datasets

    datasets.Dataset.from_dict({"text": ["a"]}).save_to_disk("d")
    datasets.load_from_disk("d").map(lambda row: {"text": "changed"})
    assert [*Path("d").glob("cache-*")]
    assert table_of("d") == [(None, 1, "a")]


def test_a_table_may_be_called_state():
    lay_out({"in/city.json": ["a", "b"], "in/state.json": ["c", "d"]})
    assert [value for *_, value in table_of("in")] == ["a", "b", "c", "d"]


@pytest.mark.parametrize("pattern", ["t/*", "t/**", "t/**/*.parquet"])
def test_a_glob_does_not_double_the_rows_that_spark_has_not_committed(pattern):
    lay_out({"t/p-0.parquet": ["a"], "t/_SUCCESS": "", "t/_temporary/0/p-0.parquet": ["a"]})
    assert table_of(pattern) == [(None, 1, "a")]


LOGS = {
    "Delta": "_delta_log/0.json",
    "Hudi": ".hoodie/hoodie.properties",
    "Iceberg": "metadata/00001-a.metadata.json",
}


@pytest.mark.parametrize("kind", LOGS)
@pytest.mark.parametrize("where", ["{}", "zip://{}::all.zip"])
@pytest.mark.parametrize("location", ["t", "t/**", "t/data/day=1", "t/data/*/*.parquet"])
def test_a_table_with_stale_rows_is_refused_however_it_is_named(kind, where, location):
    shards = {f"t/data/day=1/p-{at}.parquet": ["a"] for at in range(2)}
    lay_out({**shards, f"t/{LOGS[kind]}": "{}"})
    shutil.make_archive("all", "zip", base_dir="t")
    with pytest.raises(BadFile, match=f"in the {kind} format"):
        table_of(where.format(location))


def test_one_file_of_a_delta_table_is_read_if_it_is_named_alone():
    lay_out({"t/p-0.parquet": ["a"], "t/_delta_log/0.json": "{}"})
    assert table_of("t/p-0.parquet") == [(None, 1, "a")]


def test_a_folder_called_metadata_does_not_make_an_iceberg_table():
    lay_out({"t/data/p-0.parquet": ["a"], "t/metadata/columns.json": "{}"})
    assert table_of("t/data") == [(None, 1, "a")]


@pytest.mark.parametrize(("location", "odd"), [("in", 20), ("zip://::in.zip", 39)])
def test_a_later_shard_without_a_templates_column_stops_the_run_before_any_row(location, odd):
    lay_out({f"in/{at:02}.parquet": ["a"] for at in range(40)})
    pq.write_table(pa.table({"body": ["a"]}), f"in/{odd}.parquet")
    shutil.make_archive("in", "zip", "in")
    with (
        pytest.raises(BadFile, match=f"{odd}.parquet: the file has no columns named 'text'"),
        InputFile(location, template=Template("{text}")).rows(),
    ):
        pass


@pytest.mark.parametrize(
    "locations",
    [["in/b.jsonl", "in/a.jsonl"], ["in/*.jsonl"], ["in/?.jsonl", "in/a.jsonl"], ["i*"], ["**/*l"]],
)
def test_files_and_globs_are_one_table_in_order_of_name(locations):
    lay_out({"in/b.jsonl": ["b"], "in/a.jsonl": ["a"], "in/.a.jsonl": ["hidden"]})
    assert [(Path(file).name, value) for file, _, value in table_of(*locations)] == [
        ("a.jsonl", "a"),
        ("b.jsonl", "b"),
    ]


def test_a_file_whose_name_looks_like_a_glob_is_that_file():
    lay_out({"a[1].jsonl": ["itself"], "a1.jsonl": ["a match"]})
    assert table_of("a[1].jsonl") == [(None, 1, "itself")]


def test_each_shard_has_its_own_header():
    lay_out({"in/a.csv": "id,text\n1,a\n", "in/b.csv": "Text;id\nb;2\n"})
    assert table_of("in") == [("a.csv", 2, "a"), ("b.csv", 2, "b")]


def test_a_later_shard_may_leave_out_a_kept_key():
    lay_out({"in/a.json": '{"text": "a", "id": 1}', "in/b.json": ["b"]})
    assert [row.keep for row in rows_of("in", column="text", keep=["id"])] == [
        {"id": 1},
        {"id": None},
    ]


def test_an_archive_can_be_read_as_a_folder():
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("b.csv", "text\nb\n")
        archive.writestr("in/a.csv", "text\na\n")
    assert table_of("zip://::a.zip") == [("b.csv", 2, "b"), ("in/a.csv", 2, "a")]


@pytest.mark.parametrize(
    ("files", "options", "cause"),
    [
        ({"in/a.jsonl": ["a"], "in/b.png": PNG}, {}, "--include '*.jsonl'"),
        ({"in/a.jsonl": ["a"]}, {"include": ["*.csv"]}, "no file of the input matches"),
        ({"in/a.parquet": ["a"], "in/_delta_log/0.json": "{}"}, {}, "the Delta format"),
        ({"in/a.jsonl": "", "in/b.csv": "body\nb\n"}, {}, "b.csv: no header"),
        ({"other": ""}, {}, "cannot read in: No such file"),
    ],
)
def test_an_input_that_is_no_table_is_refused_before_any_row(files, options, cause):
    lay_out(files)
    with (
        pytest.raises(BadFile, match=re.escape(cause)),
        InputFile("in", column="text", **options).rows(),
    ):
        pass


def test_a_glob_that_matches_nothing_is_refused():
    with pytest.raises(BadFile, match=r"no file matches \*\.csv"):
        rows_of("*.csv")


@pytest.mark.parametrize(
    ("include", "names"),
    [
        (["*.txt"], ["a.TXT", "sub/b.txt"]),
        (["sub/*"], ["sub/b.txt"]),
        (["**/*.txt", "*.png"], ["a.TXT", "c.png", "sub/b.txt"]),
    ],
)
def test_include_chooses_among_a_folders_files(include, names):
    lay_out({"in/a.TXT": "a", "in/sub/b.txt": "b", "in/c.png": PNG})
    assert [row.keep["name"] for row in rows_of("in", include=include)] == names


@pytest.mark.parametrize("name", ["c.png", "unnamed"])
def test_a_picture_among_texts_is_told_of_include(name):
    lay_out({"in/a.txt": "a", f"in/{name}": PNG})
    text, picture = (row.value for row in rows_of("in", format=Format.TEXT))
    assert (text, type(picture)) == ("a", BadRow)
    assert ("--include" in str(picture), "--encoding" in str(picture)) == (True, False)


def test_a_glob_of_pictures_sends_each_whole():
    lay_out({"in/a.png": PNG, "in/b.txt": "b"})
    assert [(row.value, row.keep) for row in rows_of("in/*.png")] == [(PNG, {"name": "in/a.png"})]


def test_progress_goes_on_from_file_to_file():
    lay_out({"in/a.jsonl": ["a", "b"], "in/b.parquet": ["c"]})
    extent = InputFile("in", column="text").extent()
    assert (extent.total, [*map(extent.done, rows_of("in", column="text"))]) == (3, [1, 2, 3])


def write(name, resume=False, stop_after=None):
    with (
        InputFile("in", column="text", keep=["text"]).rows() as rows,
        open_output(name, "q", rows if resume else None) as output,
    ):
        for row in rows:
            if output.rows == stop_after:
                return output.save()
            output.add(row, row.value.upper())
        return output.save(finished=True)


READ = {
    "out.jsonl": lambda name: map(json.loads, Path(name).read_text().splitlines()),
    "out.csv": lambda name: csv.DictReader(Path(name).read_text().splitlines()),
    "out.parquet": lambda name: pq.read_table(name).to_pylist(),
}


@pytest.mark.parametrize("name", READ)
def test_a_resumed_output_names_each_rows_file(name):
    lay_out({"in/a.jsonl": ["a"], "in/b.jsonl": ["b", "c"]})
    write(name, stop_after=2)
    write(name, resume=True)
    write(name, resume=True)
    assert [(one["file"], int(one["line"]), one["output"]) for one in READ[name](name)] == [
        ("a.jsonl", 1, "A"),
        ("b.jsonl", 1, "B"),
        ("b.jsonl", 2, "C"),
    ]


@pytest.mark.parametrize("name", READ)
@pytest.mark.parametrize("stop_after", [1, None])
def test_a_shard_that_comes_before_those_done_stops_a_resume(name, stop_after):
    lay_out({"in/b.jsonl": ["b"], "in/c.jsonl": ["c"]})
    write(name, stop_after=stop_after)
    lay_out({"in/a.jsonl": ["a"]})
    with pytest.raises(BadFile, match="not what the output was made from"):
        write(name, resume=True)


@pytest.mark.parametrize("source", ["*.jsonl", "**/*.jsonl", "."])
def test_an_output_that_a_resume_would_read_as_input_is_refused(source):
    with pytest.raises(BadFile, match="is the input"):
        check_output("out.jsonl", ["other.csv", source], resume=False, overwrite=False)


def test_brackets_in_the_current_folders_name_are_no_part_of_a_glob(monkeypatch):
    lay_out({"data [old]/a.jsonl": ["a"], "data [old]/b.jsonl": ["b"]})
    monkeypatch.chdir("data [old]")
    assert table_of("*.jsonl") == [("a.jsonl", 1, "a"), ("b.jsonl", 1, "b")]
    with pytest.raises(BadFile, match="is the input"):
        check_output("out.jsonl", ["*.jsonl"], resume=False, overwrite=False)
