"""Makes reports with the command, and reads them as a browser would."""

from html.parser import HTMLParser

from click.testing import CliRunner

from jaxhooks.cli import main


class Page(HTMLParser):
    """`marks` has the kind and the tooltip of each mark on the first chart."""

    def __init__(self, markup):
        super().__init__()
        self.markup = markup
        self.tags = []
        self.marks = []
        self._texts = []
        self.feed(markup)
        self.text = " ".join("".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self._texts.append(" ")

    def handle_data(self, data):
        if self.tags and self.tags[-1][0] != "style":
            self._texts.append(data)
        names = [tag for tag, _ in self.tags]
        if names[-2:] == ["g", "title"] and names.count("svg") == 1 and data.strip():
            self.marks.append((self.tags[-2][1]["class"].removeprefix("mark "), data))

    def steps_of(self, kind):
        return [int(text.split()[1].rstrip(":")) for each, text in self.marks if each == kind]


def run_report(*arguments):
    return CliRunner().invoke(main, ["report", *map(str, arguments)])


def report_of(*workdirs, folder):
    result = run_report(*workdirs, "--output", folder / "page.html")
    assert result.exit_code == 0, result.output or result.exception
    return Page((folder / "page.html").read_text())
