import pytest

from hpsearch.backends.ssh.hosts import in_hostfile, listed
from hpsearch.core.errors import InputError


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "gpu1 slots=2\nme@10.0.0.2 slots=2\n",
        "# ours\r\n  gpu1\tslots = 2 max_slots=8  # the first\r\n\r\nme@10.0.0.2 Slots=2",
        "gpu1:2\nme@10.0.0.2:2",
        "gpu1\ngpu1\nme@10.0.0.2\nme@10.0.0.2",
    ],
)
def test_a_hostfile_of_deepspeed_or_mpi(text, encoding, tmp_path):
    (tmp_path / "hostfile").write_bytes(text.encode(encoding))
    assert in_hostfile(tmp_path / "hostfile") == [("gpu1", 2), ("me@10.0.0.2", 2)]


def test_ports_and_addresses_are_no_slots(tmp_path):
    names = ["ssh://me@gpu1:22", "fe80::2", "2001:db8::1:8", "gpu2"]
    (tmp_path / "hostfile").write_text("\n".join(names))
    assert in_hostfile(tmp_path / "hostfile") == listed(names) == [(name, None) for name in names]


@pytest.mark.parametrize(
    "line", ["gpu1 8", "gpu1 slots=0", "gpu1 slots=many", "gpu1:2222", "-oProxyCommand=x", "a;b", "$(a)"]
)
def test_a_bad_line_is_named(line, tmp_path):
    (tmp_path / "hostfile").write_text(f"gpu0\n{line}")
    with pytest.raises(InputError, match="line 2"):
        in_hostfile(tmp_path / "hostfile")


@pytest.mark.parametrize(("names", "words"), [(["a", "a"], "twice"), (["a:22"], "ssh://"), (["-v"], "not a host")])
def test_a_bad_list_is_named(names, words):
    with pytest.raises(InputError, match=words):
        listed(names)
