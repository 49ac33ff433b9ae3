import pytest

from hpsearch.config.trace import read_trace
from hpsearch.core.errors import InputError

EXPECTED = ((0, 1200, 30), (0.5, 20, 4), (61.25, 7, 1))


def read(text, tmp_path, notes=None, encoding="utf-8"):
    (tmp_path / "trace.csv").write_bytes(text.encode(encoding))
    return read_trace(tmp_path / "trace.csv", [] if notes is None else notes)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "arrival_s,input_len,output_len\n0,1200,30\n0.5,20,4\n61.25,7,1",
        "Output Len;Input Len;Arrival Time\r\n1;7;161,25\r\n30;1.200;100\r\n\r\n4;20;100,5\r\n",
        'My trace\ntimestamp_ms,user,prompt_tokens,completion_tokens\n1000,a,"1,200",30\n1500,b,20,4\n62250,c,7,1',
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 23:59:00.0000000,1200,30\n"
        "2023-11-16 23:59:00.5000000,20,4\n2023-11-17T01:00:01.25+01:00,7,1",
    ],
)
def test_a_trace_is_read_however_it_was_saved(text, encoding, tmp_path):
    assert read(text, tmp_path, encoding=encoding) == EXPECTED


def test_requests_without_tokens_are_left_out_with_a_note(tmp_path):
    assert read("time,input_len,output_len\n0,5,0\n1,5,5", tmp_path, notes := []) == ((0, 5, 5),)
    assert "Left out: 1 of" in notes[0]


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        ("", "has no request"),
        ("0,5,5\n1,5,", "request 2: a length is empty"),
        ("0,-5,5", "input_len=-5"),
        ("soon,5,5", "arrival_s=soon"),
        ("12:30,5,5", "neither seconds nor a date"),
        ("1700000000000,5,5", "name the column arrival_ms"),
    ],
)
def test_a_bad_request_is_named(rows, words, tmp_path):
    with pytest.raises(InputError, match=words):
        read(f"arrival_s,input_len,output_len\n{rows}", tmp_path)


@pytest.mark.parametrize(
    ("column", "times", "is_ambiguous"),
    [
        ("Timestamp", (0, 1500), True),
        ("timestamp", (0, 1.5), False),
        ("timestamp", (1700000000, 1700000002), False),
        ("arrival_s", (0, 1500), False),
        ("timestamp_ms", (0, 2000), False),
    ],
)
def test_whole_times_without_a_unit_get_a_warning(column, times, is_ambiguous, tmp_path):
    read(f"{column},input_len,output_len\n" + "".join(f"{time},5,5\n" for time in times), tmp_path, notes := [])
    assert ["were read as seconds" in note for note in notes] == [True] * is_ambiguous
