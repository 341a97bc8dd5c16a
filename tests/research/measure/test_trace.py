import numpy as np
import pytest

from pallas_kernels.errors import InputError
from research.measure.trace import builtin_trace, read_trace, reserved_tokens


@pytest.fixture
def read(tmp_path):
    def read(content, encoding="utf-8"):
        (tmp_path / "trace.csv").write_bytes(content.encode(encoding))
        return read_trace(tmp_path / "trace.csv").tolist()

    return read


@pytest.mark.parametrize(
    "content",
    [
        "17\n924\n4096",
        "\n17\r\n\r\n 924 \r\n4096.0\r\n\r\n",
        "length\n17\n924\n4096\n",
        "#,length\n#1,17\n#2,9.24E+02\n#3,4.096e3\n",
        "\ufeffLENGTH,id\r\n17,1\r\n\r\n924,2\r\n,\r\n4096,3\r\n",
        "sep=;\nid; Total Tokens ;note\n1;17,0;a, b\n2; 924;\n3;4096;c\n",
        '# exported\nRequests of May\n\n"id"\t"tokens"\n"1"\t"17"\n2\t924\n3\t4096\n',
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(read, content):
    assert read(content) == read(content.lstrip("\ufeff"), "utf-16") == [17, 924, 4096]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no lengths"),
        ("length\n", "no lengths"),
        ("id,size\n1,17\n", "no column named length"),
        ("length,tokens\n1,17\n", "2 columns"),
        ("17\n\n0\n", "line 3: '0'"),
        ("17\n2.5\n", "line 2: '2.5'"),
        ("17\n#N/A\n", "line 2: '#N/A'"),
        ("17\n-4\n", "line 2: '-4'"),
        ("length\n1.000\n", "line 2: '1.000'"),
        ("length\n1,024\n", "line 2: more cells"),
        ("id,length\n1,17\n2,\n", "line 3: ''"),
        ("id,length\n1,17\nTotal,17\n", "line 3: a total"),
    ],
)
def test_a_doubtful_trace_is_refused_by_line(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


def test_the_builtin_trace_follows_its_seed():
    assert builtin_trace(1).tolist() == builtin_trace(1).tolist() != builtin_trace(2).tolist()


def test_each_request_reserves_whole_pages():
    assert reserved_tokens(np.array([1, 64, 65]), 64) == 4 * 64
