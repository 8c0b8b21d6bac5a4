"""The site that `make docs` builds with Sphinx.

The pages are plain Markdown. What only the site needs is added here, as each page is read.
"""

import re
from pathlib import Path

import paceline

project, release = "Paceline", paceline.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
myst_heading_anchors = 3
default_role = "literal"  # Docstrings quote code in single backticks.
smartquotes = False  # It would turn the two hyphens of a flag into a dash.

autodoc_member_order = "bysource"
autodoc_typehints = "none"
autodoc_mock_imports = ["torch"]
napoleon_use_ivar = True
add_module_names = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"Paceline {release}"
html_show_copyright = False
html_show_sourcelink = False
html_show_search_summary = False  # Excerpts would need a web server, and the site is opened as files.
html_static_path, html_css_files = ["_static"], ["wide.css"]

# The public classes inherit members from Paceline's own classes, and from these, whose members are left out.
FOREIGN_BASES = "object, tuple, BaseException, Env, ParallelEnv, AECEnv"


def with_navigation(index: str) -> str:
    """Each section of the index becomes a section of the sidebar, with the pages that it lists."""
    for title, body in re.findall(r"^## (.+)\n((?:(?!## ).*\n)*)", index, re.MULTILINE):
        pages = "\n".join(re.findall(r"^- \[.*?\]\((.+?)\.md\)", body, re.MULTILINE))
        index += f"\n```{{toctree}}\n:hidden:\n:caption: {title}\n\n{pages}\n```\n"
    return index


def autodoc(name: str) -> str:
    path = name if "." in name else f"paceline.{name}"
    if path.rpartition(".")[2].islower():
        return f".. autofunction:: {path}\n"
    return f".. autoclass:: {path}\n   :members:\n   :inherited-members: {FOREIGN_BASES}\n"


def with_docstrings(table: re.Match[str]) -> str:
    """The names in a table's first column become links to their docstrings, which follow the table."""
    lines, directives = [], []
    for line in table[0].splitlines(keepends=True):
        for name in re.findall(r"`([\w.]+)`", line.split("|")[1]):
            target = name if "." in name else f"~paceline.{name}"
            if f"*`{name}`*" in line:  # Nobody imports it, so its module does not matter.
                target = f"~{name}"
            line = line.replace(f"`{name}`", f"{{py:obj}}`{target}`", 1)
            directives.append(autodoc(name))
        lines.append(line)
    return "".join(lines) + "\n```{eval-rst}\n" + "\n".join(directives) + "```\n"


def prepare_page(app, name: str, source: list[str]) -> None:
    if name == "index":
        source[0] = with_navigation(source[0])
    elif name == "api":
        source[0] = re.sub(r"(^\|.*\n)+", with_docstrings, source[0], flags=re.MULTILINE)
    elif name == "changelog":
        source[0] = (Path(app.srcdir).parent / "CHANGELOG.md").read_text("utf-8").replace("](docs/", "](")


def setup(app) -> None:
    app.connect("source-read", prepare_page)
