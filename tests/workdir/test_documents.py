import pytest

from jaxhooks.workdir.documents import DamagedDocument, Format


def test_a_document_of_this_format_or_an_older_one_is_read():
    content = Format(1).encode({"é": [1]})
    assert Format(2).decode(content, "it", dict) == {"é": [1]}
    assert Format(1).decode(content.decode().encode("utf-16"), "it", dict) == {"é": [1]}


def test_a_newer_format_is_refused_with_its_own_error_and_is_never_damage():
    with pytest.raises(ValueError, match=r"it has format 2, but .* up to format 1\. Upgrade"):
        Format(1, ValueError).decode(Format(2).encode({}), "it", lambda fields: fields["absent"])


@pytest.mark.parametrize(
    "content", [b"", b"\xff", b"[]", b"{}", b'{"format": "1"}', b'{"format": 0}', b'{"format": 1}']
)
def test_anything_else_is_damage(content):
    with pytest.raises(DamagedDocument):
        Format(1).decode(content, "it", lambda fields: fields["absent"])
