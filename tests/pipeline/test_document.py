"""A pipeline file that an editor or a paste has spoiled is refused with its line and the cause."""

import pytest

from treadle import PipelineError
from treadle.pipeline._config import load_pipeline

TEXT = "version: 1\noptions:\n  fuse:\n    max_ops: 9\n    max_inputs: 5\n"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace("  ", "\t"), ":3: this line is indented with a tab; indent with spaces"),
        (TEXT.replace("    max_i", "  \tmax_i"), ":5: this line is indented with a tab"),
        (TEXT.replace("  ", "\t").replace("\n", "\r\n"), ":3: .*indent with spaces"),
        ("version: 1\nremove:\n\t- unroll", ":3: .*indent with spaces"),
        (TEXT.replace(": 9", ":\t9"), ":4: this line has a tab; replace it with a space"),
        (f"```yaml\n{TEXT}```\n", ":1: this line is a Markdown code fence"),
        (TEXT.replace(": 9", ":9"), ":5: .*Line 4 needs a space after 'max_ops:'"),
        (TEXT.replace("  fuse", "\xa0\xa0fuse"), ":3: .* has a no-break space"),
        ("version: 1\nextends:\n", ":2: 'extends' must be a name, but it is empty"),
        ("# nothing yet\n", ": it is empty"),
    ],
)
def test_a_slip_in_the_syntax_is_named(tmp_path, text, message):
    (path := tmp_path / "mine.yaml").write_bytes(text.encode())
    with pytest.raises(PipelineError, match=rf"mine\.yaml{message}"):
        load_pipeline(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_windows_saved_is_read_and_its_tabs_are_found(tmp_path, encoding):
    (path := tmp_path / "mine.yaml").write_text(TEXT, encoding, newline="\r\n")
    assert [e.item.max_ops for e in load_pipeline(path).passes if e.name == "fuse"] == [9]
    path.write_text(TEXT.replace("  ", "\t"), encoding, newline="\r\n")
    with pytest.raises(PipelineError, match=r":3: .*indent with spaces"):
        load_pipeline(path)
