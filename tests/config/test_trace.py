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


@pytest.mark.parametrize(("delimiter", "mark"), [("\t", "."), (";", ","), (";", "."), ("\t", ",")])
def test_a_column_shows_whether_three_digits_are_decimals(delimiter, mark, tmp_path):
    text = "arrival_s|input_len|output_len\n0.000|5|5\n1.250|5|5\n12.001|5|5".replace(".", mark).replace("|", delimiter)
    assert [request.arrival for request in read(text, tmp_path)] == [0, 1.25, 12.001]


@pytest.mark.parametrize("others", [["400"], ["0.5", "0,5"]])
def test_three_digits_stay_ambiguous_if_their_column_does_not_settle_it(others, tmp_path):
    with pytest.raises(InputError, match=r"could be 1\.25 or 1250"):
        read("arrival_s;input_len;output_len\n" + "".join(f"{at};5;5\n" for at in [*others, "1.250"]), tmp_path)


@pytest.mark.parametrize(("step", "is_rounded"), [(600, True), (60, True), (1, True), (0.001, False)])
def test_rounded_times_get_a_warning(step, is_rounded, tmp_path):
    rows = "".join(f"{600 + number / 20 // step * step},5,5\n" for number in range(2400))
    read(f"arrival_s,input_len,output_len\n{rows}", tmp_path, notes := [])
    assert ["If the times were rounded" in note for note in notes] == [True] * is_rounded


@pytest.mark.parametrize("step", [0, 0.001])
def test_ties_at_zero_or_within_a_millisecond_get_no_warning(step, tmp_path):
    rows = "".join(f"{number // 2 * step},5,5\n" for number in range(100))
    assert len(read(f"arrival_s,input_len,output_len\n{rows}", tmp_path, notes := [])) == 100 and not notes


def test_a_spreadsheets_numbers_for_dates_are_not_taken_for_seconds(tmp_path):
    rows = "input_len,output_len\n45292.5,5,5\n45292.625,5,5"
    with pytest.raises(InputError, match="numbers for dates"):
        read(f"timestamp,{rows}", tmp_path)
    assert read(f"arrival_s,{rows}", tmp_path)[1].arrival == 0.125
