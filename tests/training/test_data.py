import codecs
import copy
import csv
import gzip
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from tokenizers.processors import TemplateProcessing

from diloco_recipes import rows as formats
from diloco_recipes.config import load_config
from diloco_recipes.corpus import IGNORED, load_corpus, load_data, tokenize
from diloco_recipes.errors import InputError
from diloco_recipes.models import build_tokenizer
from diloco_recipes.rows import BLOCKS, Example, python_reference
from diloco_recipes.schema import Config, DataConfig
from diloco_recipes.sites import DataShare

RELEASED = {
    ("text.txt", False): ("87ead7eeb44c87ab", "db80ff77d077b462"),
    ("rows.jsonl", False): ("ede07847f649b345", "7febd9b64f25f6ab"),
    ("rows.jsonl", True): ("7dac36a5567ccfa4", "e2216eda17aa5db6"),
}
USER, ASSISTANT = {"role": "user", "content": "2+2?"}, {"role": "assistant", "content": "four"}
CHAT = Example("<user>2+2?<eos><assistant>four<eos>", len("<user>2+2?<eos><assistant>"), True)


def read_examples(path, tokenizer, **columns):
    return list(formats.read_examples(path, tokenizer, columns))


def write(rows: list, name: str = "d.jsonl") -> Path:
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return Path(name)


@pytest.mark.parametrize(
    ("row", "example"),
    [
        ({"text": "a\u2028b", "id": 3}, Example("a\u2028b")),
        ({"prompt": "2+2=", "completion": "4"}, Example("2+2=4", 4)),
        ({"question": "2+2?", "answer": 4}, Example("2+2?\n4", 5)),
        ({"prompt": "a", "completion": '[{"role": "user"}]'}, Example('a[{"role": "user"}]', 1)),
        ({"text": "a", "messages": None}, Example("a")),
        ({"Question": "q", "Answer": "a"}, Example("q\na", 2)),
        ({"messages": [USER, ASSISTANT], "tools": "none"}, CHAT),
        ({"messages": [USER, ASSISTANT]}, CHAT),
        ({"prompt": [USER], "completion": [ASSISTANT]}, CHAT),
        ({"instruction": "2+2?", "input": "", "output": "four"}, CHAT),
        (
            {
                "conversations": [
                    {"from": "human", "value": "2+2?"},
                    {"from": "gpt", "value": "four"},
                ]
            },
            CHAT,
        ),
        ({"messages": [USER, ASSISTANT | {"content": [{"type": "text", "text": "four"}]}]}, CHAT),
    ],
)
def test_each_kind_of_row(tokenizer, row, example):
    assert read_examples(write([row]), tokenizer) == [example]


@pytest.mark.parametrize(
    "save",
    [
        lambda text: codecs.BOM_UTF8 + text.encode(),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"\n{text}\n \n".encode(),
        lambda text: text.rstrip().encode(),
    ],
)
@pytest.mark.parametrize("suffix", [".txt", ".JSONL"])
def test_a_file_reads_the_same_however_it_was_saved(tokenizer, save, suffix):
    text = '{"text": "café\u2028"}\n{"text": "東京"}\n'
    clean, saved = Path(f"clean{suffix}"), Path(f"saved{suffix}")
    clean.write_bytes(text.encode())
    saved.write_bytes(save(text))
    assert read_examples(saved, tokenizer) == read_examples(clean, tokenizer)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("d.jsonl", b'{"text": "a"}\n\n{"text": ', "d.jsonl, line 3: not JSON"),
        ("d.json", b'[{"text": "a"},\n3]', "d.json, row 2: each row must be one object"),
        ("d.jsonl", b'"a"', "line 1: each row must be one object"),
        ("d.jsonl", b'{"body": "a"}', "instruction and output; found body"),
        ("d.jsonl", b'{"question": "a", "answer": null}', "found question, answer (null)"),
        ("d.jsonl", b'{"text": ["a"]}', 'text must be text, not ["a"]'),
        ("d.jsonl", b'{"messages": ["hi"]}', "messages must be a list of"),
        ("d.jsonl", b'{"messages": [{"role": "user"}]}', "content must be text"),
        ("d.jsonl", rb'{"text": "\ud83d"}', "line 1: "),
        ("d.txt", "café noir".encode("cp1252"), r"not UTF-8 text near b'caf\xe9 noir'"),
        ("d.txt", "abc".encode("utf-16"), "save the file as UTF-8"),
        ("d.json", b'{"text": "a"}\n{"text": "b"}', "and .jsonl a row a line"),
        ("d.txt", "abc".encode("utf-16-le"), "save the file as UTF-8"),
        ("d.txt", b" \n", "holds no text"),
        ("d.txt", b"a few words", "too short"),
        ("d.xlsx", b"a,b", "found no file that ends in one of .txt .jsonl"),
        ("d.csv", b"a,b\n1,2", "found no header with known columns, and it begins with 'a,b'"),
        ("d.csv", b"n,text\n1,fine\n2,well, no", "line 3: it has 3 cells, and the header has 2"),
        ("d.csv", b"n,text\n1,a\nn,text\n2,b", "line 3: it repeats the header"),
        ("d.csv", b"text,text\na,b", "line 1: two columns are named text"),
        ("d.csv", b"body,n\na,1\nText | Audio,2\nb,3", "found no header"),
        ("d.csv", b'n,body\n1,"a\ntext\nb"', "found no header"),
        ("d.csv", b'text\n"open\nmore', "line 2: unexpected end of data"),
        ("d.tsv", b'prompt\tcompletion\na\t"one\nb\tsize 5"', "line 2: a quote here joins"),
        ("d.jsonl", b'{"conversations": [{"from": "Bob", "value": ""}]}', "speaker 'bob' is none"),
        ("d.parquet", b"PAR1 cut short", "d.parquet cannot be read"),
        ("d.jsonl.gz", gzip.compress(b'{"text": "a"}', mtime=0)[:-9], "d.jsonl.gz cannot be read"),
        (
            "d.jsonl",
            b'{"messages": [{"role": "assistant", "tool_calls": [{"name": "add"}]}]}',
            "chat template leaves tool calls out",
        ),
    ],
)
def test_bad_data_names_the_cause(tokenizer, name, content, message):
    Path(name).write_bytes(content)
    with pytest.raises(InputError, match=re.escape(message)):
        load_corpus(DataConfig(train=name), tokenizer)


@pytest.mark.parametrize(("levels", "cause"), [(100, "more than 100 levels"), (10**5, "recursion")])
def test_a_row_that_is_nested_too_deeply_is_named(tokenizer, levels, cause):
    Path("d.jsonl").write_text('{"text": "a", "more": ' + "[" * levels + "]" * levels + "}")
    with pytest.raises(InputError, match=f"line 1: .*{cause}"):
        read_examples(Path("d.jsonl"), tokenizer)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.csv", '"prompt", "completion"\n"a", "b"\n'),
        ("d.csv", "Texts, as of May\n\nid;prompt;completion\n1;a;b\n"),
        ("d.csv", "Text\n\nprompt,completion\na,b\n"),
        ("d.csv", "Text;;\n;;\nid;prompt;completion\n1;a;b\n"),
        ("d.tsv", "prompt,completion\na,b\n"),
        ("d.jsonl", '{"data": [1], "prompt": "a", "completion": "b"}\n{"prompt": null}\n'),
    ],
)
def test_what_only_looks_like_something_else(tokenizer, name, content):
    Path(name).write_text(content)
    assert read_examples(Path(name), tokenizer) == [Example("ab", 1)]


@pytest.mark.parametrize("separator", ",;")
@pytest.mark.parametrize("more", [[], ["label"]])
def test_no_row_of_a_valid_table_is_lost(tokenizer, separator, more):
    texts = ["a;", "b, c", "Text | Audio | Video", "text", "d\nprompt,completion,x\ne", "text;f;g"]
    with Path("d.csv").open("w", newline="") as file:
        rows = [["text", *more], *([text, *[1] * len(more)] for text in texts)]
        csv.writer(file, delimiter=separator).writerows(rows)
    assert read_examples(Path("d.csv"), tokenizer) == list(map(Example, texts))


def test_a_key_names_the_columns(tokenizer):
    path = write([{"Query": "2+2=", "reply": "4", "text": "other"}])
    assert read_examples(path, tokenizer, prompt="Query", completion="reply") == [
        Example("2+2=4", 4)
    ]
    with pytest.raises(InputError, match=r"data\.columns names body; found Query, reply, text"):
        read_examples(path, tokenizer, prompt="body", completion="reply")


def test_text_gets_no_second_start_or_end_token(tokenizer):
    marked = copy.deepcopy(tokenizer)
    marked.add_special_tokens({"bos_token": "<s>"})
    start = [("<s>", marked.bos_token_id)]
    marked.backend_tokenizer.post_processor = TemplateProcessing("<s> $A", special_tokens=start)
    texts = "a b", "<s>a b", "a b<eos>", "<s>a b<eos>"
    (tokens,) = {tuple(each) for each in tokenize(list(map(Example, texts)), marked, False)}
    assert (tokens[0], tokens[-1]) == (~marked.bos_token_id, marked.eos_token_id)


def test_a_long_text_is_cut_as_if_it_were_read_whole(tokenizer):
    text = "\n\n" + 3 * (python_reference().text + "x" * 150_000 + "\n" * 70_000)
    Path("long.txt").write_text(text, encoding="utf-8")
    *blocks, last = read_examples(Path("long.txt"), tokenizer)
    assert blocks[0].first and not any(block.last for block in blocks)
    assert [b.text for b in blocks] + BLOCKS.findall(last.text) == BLOCKS.findall(text.strip())


@pytest.mark.parametrize(("name", "masked"), RELEASED)
def test_files_give_the_sequences_of_the_first_release(name, masked):
    """The checksums are those that release 1 gave."""
    released = Path(__file__).parent / "golden-data"
    config = DataConfig(str(released / name), seq_len=16, mask_prompts=masked)
    tokenizer = build_tokenizer(Config(tokenizer=str(released)))
    assert load_corpus(config, tokenizer).checksums() == RELEASED[name, masked]


def test_chats_need_a_template(tokenizer):
    plain = copy.deepcopy(tokenizer)
    plain.chat_template = None
    with pytest.raises(InputError, match="no chat template"):
        read_examples(write([{"messages": [USER, ASSISTANT]}]), plain)


@pytest.mark.parametrize(
    "row", [{"question": "2+2?", "answer": "four"}, {"messages": [USER, ASSISTANT]}]
)
def test_masked_prompts_leave_only_the_answers_in_the_loss(tokenizer, row):
    config = DataConfig(train=str(write([row] * 50)), seq_len=64, held_out_sequences=1)
    tokens, labels = load_corpus(config, tokenizer).held_out[0]
    assert (tokens == labels).all()
    tokens, labels = load_corpus(replace(config, mask_prompts=True), tokenizer).held_out[0]
    assert "2+2?" in tokenizer.decode(tokens)
    assert ("four<eos>" * 50).startswith(tokenizer.decode(labels[labels != IGNORED]))


def test_held_out_text_is_never_trained_on(tokenizer):
    corpus = load_corpus(DataConfig(), tokenizer)
    assert not {row.tobytes() for row in corpus.held_out} & {row.tobytes() for row in corpus.train}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([], "0 sequences are left to train 2 .* lower data.seq_len or data.held_out_sequences"),
        (["rl.reward=a.py:b"], "0 prompts are left to train 2 .* lower data.held_out_sequences"),
    ],
)
def test_data_that_is_all_held_out_is_refused(tiny, settings, message):
    train = write([{"prompt": "a", "completion": "word " * 20}])
    with pytest.raises(InputError, match=message):
        load_data(load_config([*tiny, f"data.train={train}", *settings]))


def test_a_separate_held_out_file_leaves_all_the_training_data(tokenizer):
    train, held_out = write([{"text": "a" * 31}] * 9), write([{"text": "z" * 31}] * 3, "h.jsonl")
    corpus = load_corpus(DataConfig(str(train), str(held_out), seq_len=32), tokenizer)
    assert (len(corpus.train), len(corpus.held_out)) == (9, 3)
    assert tokenizer.decode(corpus.held_out[0, 0]) == "z" * 31 + "<eos>"


def test_shards_stay_disjoint_at_any_step_and_each_pass_covers_its_shard():
    def seen(island: int, steps: range, seed: int = 0) -> list[int]:
        return [item for step in steps for item in DataShare(island, 3).indices(20, step, 2, seed)]

    assert seen(0, range(3)) != seen(0, range(3), seed=1)
    for island in range(3):
        assert set(seen(island, range(1000, 1050))) == set(range(island, 20, 3))
    first, second = seen(2, range(3)), seen(2, range(3, 6))
    assert sorted(first) == sorted(second) == list(range(2, 20, 3))
    assert first != second


@pytest.mark.parametrize("sharers", [[0], [3], [0, 2], [1, 2, 3]])
def test_islands_with_the_same_data_cover_all_of_it_once_in_each_pass(sharers):
    vacant = tuple(island for island in range(4) if island not in sharers)
    shares = [DataShare(island, 4, vacant) for island in sharers]
    for epoch in (0, 7):
        drawn = [
            item for share in shares for item in share.indices(23, epoch, share.size(23), seed=0)
        ]
        assert sorted(drawn) == list(range(23))


def test_batches_are_those_of_the_first_release_until_a_vacant_shard_is_reached():
    released = [[7, 13, 10], [19, 16, 1], [4, 1, 4], [13, 7, 16]]
    assert [DataShare(1, 3).indices(20, step, 3, seed=5) for step in range(4)] == released
    assert [DataShare(1, 3, (0, 2)).indices(20, step, 3, seed=5) for step in range(2)] == released[
        :2
    ]
