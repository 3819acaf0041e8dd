import pytest

from rlhf_ext.train._prompts import OPENINGS, hold_out, read_prompts


@pytest.mark.parametrize(
    "content",
    [
        'The café was\nI said, "no"\n',
        '\ufeffThe café was\r\nI said, "no"',
        '\n  The café was \r\r \t\rI said, "no"\n\n',
    ],
)
def test_text_as_people_save_it(tmp_path, content):
    (tmp_path / "p.txt").write_bytes(content.encode())
    assert read_prompts(tmp_path / "p.txt") == ["The café was", 'I said, "no"']


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.txt", b" \n\n", "holds no prompts"),
        ("p.txt", "one\ncafé".encode("cp1252"), r"not UTF-8 text \(line 2\)"),
        ("p.txt", "one".encode("utf-16"), "not UTF-8"),
        ("p.txt", "one".encode("utf-16-le"), "NUL bytes"),
        ("p.JSONL", b'{"prompt": "one"}', "must be plain text"),
    ],
)
def test_what_would_be_misread_is_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / name)


def test_the_openings():
    openings = read_prompts(OPENINGS)
    assert len(set(openings)) == len(openings) == 300


def test_no_held_out_prompt_is_trained_on_even_if_repeated():
    training, held_out = hold_out([str(i) for i in range(20)] * 2, seed=0)
    assert (len(training), len(held_out)) == (32, 4)
    assert not set(training) & set(held_out)
    assert hold_out(["one"], seed=0) == (["one"], [])
